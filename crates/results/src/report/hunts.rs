//! Prepares a stress test for the HTML template.

use crate::hunt::{Hunt, Outcome, Story};
use crate::sheet::Sheet;
use crate::text::clean;

pub(super) struct HuntView {
    pub(super) title: String,
    /// The verdict as a sentence, with its CSS class.
    pub(super) verdict: (String, &'static str),
    pub(super) disclaimers: Vec<String>,
    pub(super) grid: Sheet,
    pub(super) stories: Vec<Story>,
    pub(super) details: Vec<Sheet>,
}

impl HuntView {
    pub(super) fn of(hunt: &Hunt, input: &str) -> Self {
        let (verdict, class) = match (hunt.has_failed(), hunt.self_test) {
            (true, false) => ("The hunt FAILED: wrong data arrived.", "bad"),
            (true, true) => ("The self-test FAILED.", "bad"),
            _ if hunt.count(Outcome::Broke) > 0 => ("The hunt is INCOMPLETE: a cell broke.", "bad"),
            _ if hunt.error.is_some() || hunt.count(Outcome::Skipped) == hunt.cells.len() => {
                ("The hunt is INCOMPLETE.", "unsure")
            }
            (false, false) => ("The hunt found no wrong data.", "good"),
            (false, true) => ("The checks work.", "good"),
        };
        let facts =
            [("started", &hunt.started)].into_iter().chain(hunt.options.iter().map(|(name, value)| (&**name, value)));
        let options = Sheet::of("Options", ["what", "value"], facts.map(|(name, value)| [clean(name), clean(value)]));
        Self {
            title: format!("{input}: {}", hunt.title()),
            verdict: (format!("{input}: {verdict} {}", hunt.conclusion()), class),
            disclaimers: hunt.disclaimers().iter().map(|line| format!("{input}: {line}")).collect(),
            grid: hunt.grid(),
            stories: hunt.stories(),
            details: hunt.details().into_iter().chain(options).collect(),
        }
    }
}
