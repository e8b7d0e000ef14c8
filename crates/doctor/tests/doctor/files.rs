//! Tests the reading of facts files: format 1, invalid files, and control characters in their text.

use ferrybench_doctor::Diagnosis;
use ferrybench_doctor::facts::{Facts, NvlinkEnd};
use serde_json::{Value, json};

use crate::machines::{assert_report_contains, healthy_server, make_two_ranks, report, to_json};

/// A file as the first release wrote it. It must never be edited.
const FORMAT_1: &str = include_str!("../format-1.json");

#[test]
fn a_format_1_file_is_read_without_loss() {
    let facts = Facts::read(FORMAT_1.as_bytes()).unwrap();
    fn contains_all(new: &Value, old: &Value) -> bool {
        match old {
            Value::Object(fields) => fields.iter().all(|(name, old)| contains_all(&new[name], old)),
            Value::Array(items) => items.iter().enumerate().all(|(index, old)| contains_all(&new[index], old)),
            _ => new == old,
        }
    }
    assert!(contains_all(&serde_json::from_str(&to_json(&facts)).unwrap(), &serde_json::from_str(FORMAT_1).unwrap()));
    assert_report_contains(
        &facts,
        &["NOT A RESULT: the GPU is emulated", "GPUDirect RDMA is unavailable on rxe0, rxe1"],
    );
}

#[test]
fn a_reformatted_file_with_bom_and_crlf_is_read() {
    let pretty = format!("{:#}", serde_json::from_str::<Value>(&to_json(&healthy_server())).unwrap());
    assert_eq!(Facts::read(format!("\u{feff}\r\n{}", pretty.replace('\n', "\r\n")).as_bytes()), Ok(healthy_server()));
}

#[test]
fn an_invalid_file_is_rejected_with_the_cause() {
    let (good, mut crowded) = (to_json(&healthy_server()), healthy_server());
    crowded.ranks[0].devices.gpus.resize(65, Default::default());
    for (text, cause) in [
        (String::new(), "it is empty"),
        ("{}".into(), "not a file from ferry doctor"),
        (good[..500].into(), "cut short"),
        (good.replace(r#""format_version":1"#, r#""format_version":2"#), "use a newer release"),
        (good.replace("ferrybench-doctor", "ferrybench"), "read those with ferry explain"),
        (good.replace(r#""ranks":[0,0]"#, r#""ranks":[0,9]"#), "names a rank that is not in the file"),
        (good.replace(r#""mtu":4096"#, r#""mtu":"big""#), "damaged: invalid type"),
        (to_json(&Facts { ranks: Vec::new(), ..healthy_server() }), "from 1 to 1024 ranks"),
        (to_json(&crowded), "limit of 64 GPUs"),
        (good.replacen(r#""gigatransfers":16.0"#, r#""gigatransfers":-1"#, 1), "a PCIe link of an impossible speed"),
    ] {
        assert!(Facts::read(text.as_bytes()).unwrap_err().contains(cause), "{cause}");
    }
}

#[test]
fn oversized_lists_are_truncated_while_parsing() {
    let many = Value::from(vec![json!({}); 40_000]);
    let devices = json!({"gpus": many, "adapters": [{"bus": {"hops": many}, "ports": many, "registrations": many}]});
    let kept = |file: Value| serde_json::from_str::<Facts>(&file.to_string()).unwrap();
    let (wide, deep) = (kept(json!({"ranks": many, "trials": many})), kept(json!({"ranks": [{"devices": devices}]})));
    assert_eq!([wide.ranks.len(), wide.trials.len()], [1025, 32_769]);
    assert_eq!([deep.ranks[0].devices.gpus.len(), deep.ranks[0].devices.adapters[0].bus.hops.len()], [65, 256]);
    let nic = &deep.ranks[0].devices.adapters[0];
    assert_eq!([nic.ports.len(), nic.registrations.len()], [256; 2]);
}

#[test]
fn the_ends_of_nvlinks_are_stored_as_strings() {
    let ends = vec![NvlinkEnd::Switch, NvlinkEnd::Device("0000:24:00.0".into()), NvlinkEnd::Unknown];
    let stored = json!(["switch", "0000:24:00.0", ""]);
    assert_eq!(json!(ends), stored);
    assert_eq!(serde_json::from_value::<Vec<NvlinkEnd>>(stored).unwrap(), ends);
}

/// Randomly replaces some values with others of the same type, and empties or shortens some objects and arrays.
fn scramble(value: &mut Value, random: &mut fastrand::Rng) {
    match value {
        Value::Object(fields) if random.u8(..60) == 0 => fields.clear(),
        Value::Object(fields) => {
            let is_free = |name: &str| {
                !["format", "format_version", "outcome", "memory", "peer_memory", "gdrdrv"].contains(&name)
            };
            fields.iter_mut().filter(|(name, _)| is_free(name)).for_each(|(_, field)| scramble(field, random));
        }
        Value::Array(items) if items.len() > 3 && random.u8(..8) == 0 => items.truncate(random.usize(..items.len())),
        Value::Array(items) => items.iter_mut().for_each(|item| scramble(item, random)),
        _ if random.u8(..12) > 0 => {}
        Value::Bool(flag) => *flag = !*flag,
        Value::Number(number) if number.as_u64() != Some(0) => *value = [0, 1, 255][random.usize(..3)].into(),
        Value::String(text) => *text = ["", "\u{1b}[2J\nFAULT"][random.usize(..2)].into(),
        _ => {}
    }
}

#[test]
fn scrambled_facts_cause_no_panic_and_no_control_characters() {
    let (mut facts, mut random, mut read) = (healthy_server(), fastrand::Rng::with_seed(1), 0);
    make_two_ranks(&mut facts);
    let whole: Value = serde_json::from_str(&to_json(&facts)).unwrap();
    for _ in 0..300 {
        let mut file = whole.clone();
        scramble(&mut file, &mut random);
        let Ok(facts) = Facts::read(file.to_string().as_bytes()) else { continue };
        let text = report(&facts);
        assert!(!text.contains('\u{1b}') && !text.contains("\nFAULT"), "{text}");
        read += usize::from(Diagnosis::of(&facts).faults().is_some());
    }
    assert!(read > 10, "the scrambled machines have faults to find");
}
