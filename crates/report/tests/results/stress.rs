//! Tests how the HTML report shows a stored stress test (`ferry verify`), and that inconsistent ones are rejected.

use ferrybench_analysis::read::Loader;
use ferrybench_report::Report;
use serde_json::{Value, json};

use crate::support::{FORMAT_1_STRESS, capture_output};

/// Returns the HTML report of the stress test fixture, whose second cell failed, after `edit` has changed it.
fn page(edit: impl FnOnce(&mut Value)) -> Result<String, String> {
    let mut record: Value = serde_json::from_str(FORMAT_1_STRESS).unwrap();
    edit(&mut record["hunts"][0]);
    let text = serde_json::to_string_pretty(&record).unwrap();
    let results = Loader::default()
        .with_report_only_results()
        .load_stream("file", text.as_bytes())
        .map_err(|error| error.to_string())?;
    Ok(capture_output(|out| Report::new(&[("file", &results)], None).unwrap().write_html(out)))
}

#[test]
fn the_report_has_the_grid_the_finding_and_its_replay_command() {
    let page = page(|_| ()).unwrap();
    for text in [
        "The stress test FAILED: wrong data arrived. Cells: 1 passed, 1 failed, 0 aborted, 2 skipped.",
        "<li>file: NOT A RESULT: a fault is planted (default-stream:above=32768)</li>",
        "<td>staged</td><td>pass</td><td class=\"alarm\">FAIL</td>",
        "Found: an earlier message, only above 32,768 B, ",
        "size=32769,slow-kernel",
    ] {
        assert!(page.contains(text), "{text}");
    }
}

#[test]
fn a_setting_is_blamed_only_where_its_other_value_passed() {
    let blames = |outcome: &str| {
        let page = page(|stress_test| {
            stress_test["cells"][0]["outcome"] = json!(outcome);
            stress_test["cells"][1]["findings"][0]["conditions"] = json!([]);
        });
        ["only with non-blocking streams", "only with transport"].map(|text| page.as_ref().unwrap().contains(text))
    };
    assert_eq!([blames("pass"), blames("broke")], [[true, false], [false, false]]);
}

#[test]
fn a_setting_is_blamed_only_if_the_failure_reproduced() {
    let with = |field: &str, value: Value| {
        let page = page(|stress_test| {
            let finding = &mut stress_test["cells"][1]["findings"][0];
            (finding["conditions"], finding[field]) = (json!([]), value);
        });
        ["only with non-blocking streams", "ran out of time"].map(|text| page.as_ref().unwrap().contains(text))
    };
    assert_eq!([with("failed_repeats", json!(0)), with("cut_short", json!(true))], [[false, false], [true, true]]);
}

#[test]
fn an_aborted_stress_test_is_incomplete() {
    let page = page(|stress_test| {
        (stress_test["cells"][1]["outcome"], stress_test["cells"][1]["findings"]) = (json!("broke"), json!([]))
    });
    assert!(page.unwrap().contains("The stress test is INCOMPLETE"));
}

#[test]
fn input_text_is_escaped() {
    let text = json!("<script>\u{1b}[2J");
    let page = page(|stress_test| {
        for pointer in [
            "/version",
            "/axes/0/name",
            "/options/inject",
            "/cells/1/settings/streams",
            "/cells/2/reason",
            "/cells/1/findings/0/replay",
            "/cells/1/findings/0/mismatch/kind",
        ] {
            *stress_test.pointer_mut(pointer).unwrap() = text.clone();
        }
    });
    assert!(page.is_ok_and(|page| !page.contains("<script") && !page.contains('\u{1b}')));
}

#[test]
fn an_inconsistent_stress_test_is_rejected() {
    for (pointer, value, cause) in [
        ("/axes", json!([]), "one cell for each combination"),
        ("/axes/2/values", json!([]), "one cell for each combination"),
        ("/cells/1/outcome", json!("pass"), "findings and outcome disagree"),
        ("/cells/0/outcome", json!("fine"), "the record is damaged"),
    ] {
        assert!(
            page(|stress_test| *stress_test.pointer_mut(pointer).unwrap() = value).unwrap_err().contains(cause),
            "{pointer}"
        );
    }
}
