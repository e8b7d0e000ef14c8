//! Parses the value of `--inject`, which names a fault to inject into a transport. Filters such as `:above=4K` restrict
//! the fault to some of the messages.

use ferrybench_transport::{Fault, FaultKind};
use strum::VariantNames;

use super::values;

/// Parses `KIND`, followed by `:NAME=VALUE` for each filter. `KIND:R:M` is short for `KIND:rank=R:message=M`.
pub(crate) fn parse(text: &str) -> Result<Fault, String> {
    let text = text.to_lowercase();
    let (kind, filters) =
        text.split_once(':').map_or((&*text, Vec::new()), |(kind, rest)| (kind, rest.split(':').collect()));
    let kind: FaultKind = kind.parse().map_err(|_| format!("the faults are {}", FaultKind::VARIANTS.join(", ")))?;
    let filters: Vec<_> = match filters[..] {
        [rank, message] if !text.contains('=') => vec![("rank", rank), ("message", message)],
        _ => filters.iter().map(|filter| filter.split_once('=').unwrap_or(("", ""))).collect(),
    };
    let mut fault = Fault::from(kind);
    for (name, value) in filters {
        let (filter, value) = match name {
            "above" => (&mut fault.above, values::size(value)),
            "up-to" => (&mut fault.up_to, values::size(value)),
            "every" => (&mut fault.every, values::count::<1, { usize::MAX }>(value)),
            "rank" => (&mut fault.rank, values::count::<0, 1>(value)),
            "message" => (&mut fault.message, values::count::<0, { usize::MAX }>(value)),
            _ => return Err("a filter is :above=BYTES, :up-to=BYTES, :every=N, :rank=N or :message=N".into()),
        };
        *filter = Some(value.map_err(|why| format!("{name}: {why}"))?);
        if !(kind.corrupts_data() || (kind == FaultKind::DefaultStream && ["above", "up-to"].contains(&name))) {
            return Err(format!("{kind} is a bug of the whole transport, so it does not accept :{name}"));
        }
    }
    if fault.above.zip(fault.up_to).is_some_and(|(above, most)| above >= most) {
        return Err("no size matches both :above and :up-to".into());
    }
    Ok(fault)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_and_display_round_trip() {
        for text in ["flip", "flip:1:21", "swap:rank=0:above=32768:up-to=65536:every=7", "default-stream:above=8"] {
            assert_eq!(parse(text).unwrap().to_string(), text);
        }
        assert_eq!(parse("Drop:message=3:rank=1:Above=1K"), parse("drop:rank=1:message=3:above=1024"));
    }

    #[test]
    fn parse_errors_name_the_cause() {
        for (text, cause) in [
            ("melt", "the faults are drop, "),
            ("flip:1", "a filter is"),
            ("flip:2:0", "rank: expected a whole number from 0 to 1"),
            ("flip:every=0", "every: expected"),
            ("flip:above=8:up-to=8", "no size"),
            ("slot-reuse:above=8", "does not accept :above"),
        ] {
            assert!(parse(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
