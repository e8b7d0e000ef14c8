//! Tests how the record of `ferry matrix` is validated and shown in the HTML report.

use ferrybench_analysis::read::Loader;
use ferrybench_report::Report;
use serde_json::{Value, json};

use crate::support::{FORMAT_1_MPI, capture_output};

fn page(edit: impl FnOnce(&mut Value)) -> Result<String, String> {
    let mut record: Value = serde_json::from_str(FORMAT_1_MPI).unwrap();
    edit(&mut record["matrices"][0]);
    let read = Loader::default().with_report_only_results().load_stream("file", record.to_string().as_bytes());
    let results = read.map_err(|error| error.to_string())?;
    Ok(capture_output(|out| Report::new(&[("file", &results)], None).unwrap().write_html(out)))
}

#[test]
fn input_text_is_escaped() {
    let page = page(|matrix| {
        matrix["ranks"][1]["host"] = "<b>\"host".into();
        matrix["cells"][0] = json!({"ranks": [0, 1], "verdict": "failed", "measurements": 1, "reason": "<script>"});
    });
    let page = page.unwrap();
    assert!(page.contains(r#"class="failed" title="1 to 0: failed""#) && page.contains("FAILED LINK: ranks 0 ("));
    assert!(!page.contains("<b>") && !page.contains("<script>"));
}

#[test]
fn a_long_host_name_is_truncated_in_findings() {
    let page = page(|matrix| {
        matrix["ranks"][0]["host"] = "h".repeat(9999).into();
        matrix["cells"][0] = json!({"ranks": [0, 1], "verdict": "failed", "measurements": 1, "reason": "lost"});
    });
    assert!(page.unwrap().contains(&format!("FAILED LINK: ranks 0 ({}…", "h".repeat(399))));
}

#[test]
fn an_inconsistent_matrix_is_rejected() {
    for (pointer, value, cause) in [
        ("/ranks", json!([]), "too few ranks"),
        ("/cells/0/ranks", json!([1, 1]), "an invalid pair"),
        ("/cells/0/ranks", json!([0, 99]), "an invalid pair"),
        ("/cells/0/ranks", json!([0, 2]), "a pair twice"),
        ("/cells", json!([]), "lacks pairs"),
        ("/cells/0/figures", json!(null), "contradict their verdict"),
        ("/cells/0/figures/latency_us", json!(-1), "contradict their verdict"),
        ("/cells/0/figures/latency_us", json!(5e-324), "contradict their verdict"),
        ("/slow_ranks", json!([{"rank": 9, "slow_with": 1, "partners": 1}]), "a rank that it does not contain"),
        ("/slow_ranks", vec![json!({"rank": 0, "slow_with": 1, "partners": 1}); 2].into(), "a slow rank twice"),
        ("/kinds", vec![json!({"kind": "", "pairs": 1, "latency_us": 1, "bw_mb_s": 1}); 1025].into(), "too many kinds"),
    ] {
        let message = page(|matrix| *matrix.pointer_mut(pointer).unwrap() = value).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}
