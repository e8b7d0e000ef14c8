//! A fuzzing mutator for JSON. Its output is always valid JSON, and most values keep their types.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::{edge_number, random_word};

/// Applies one to three random mutations. Returns `None` if `text` is not a JSON object or a mutation finds no target.
pub(crate) fn mutate(text: &str, random: &mut Rng, words: &str) -> Option<String> {
    let mut root = serde_json::from_str(text).ok().filter(Value::is_object)?;
    for _ in 0..random.usize(1..4) {
        let mut all = Vec::new();
        collect_pointers(&root, String::new(), &mut all);
        let chosen = random.choice(&all)?;
        let same_key: Vec<_> = all.iter().filter(|other| last_key(other) == last_key(chosen)).collect();
        let new = match random.u8(..8) {
            0 => root.pointer(random.choice(&same_key)?)?.clone(),
            _ => mutate_value(root.pointer(chosen)?.clone(), random, words),
        };
        // Many code paths need several fields to agree, so some mutations change every field with the same key.
        let is_everywhere = random.u8(..5) == 0;
        for pointer in same_key.into_iter().filter(|&other| other == chosen || is_everywhere) {
            root.pointer_mut(pointer).into_iter().for_each(|value| value.clone_from(&new));
        }
    }
    Some(root.to_string())
}

/// Appends the JSON pointer of everything inside `value` to `all`. `own` is the pointer of `value` itself.
fn collect_pointers(value: &Value, own: String, all: &mut Vec<String>) {
    let fields = value.as_object().into_iter().flatten();
    let fields = fields.map(|(key, field)| (key.replace('~', "~0").replace('/', "~1"), field));
    let items = value.as_array().into_iter().flatten().enumerate().map(|(index, item)| (index.to_string(), item));
    for (step, inner) in fields.chain(items) {
        all.push(format!("{own}/{step}"));
        collect_pointers(inner, format!("{own}/{step}"), all);
    }
}

/// Returns the end of a JSON pointer, from its last object key on.
fn last_key(pointer: &str) -> &str {
    let keyed = pointer.trim_end_matches(|c: char| c.is_ascii_digit() || c == '/');
    &pointer[keyed.rfind('/').unwrap_or(0)..]
}

fn mutate_value(value: Value, random: &mut Rng, words: &str) -> Value {
    let (extreme, text): (Value, Value) = (edge_number(random).parse().unwrap(), random_word(random, words).into());
    match value {
        _ if random.u8(..24) == 0 => Value::Null,
        Value::Null => random.choice([extreme, text, true.into(), false.into(), json!({})]).unwrap(),
        Value::Bool(flag) => (!flag).into(),
        Value::Number(old) => match (old.as_u64(), random.u8(..4)) {
            (Some(_), 0) => random.u64(..5).into(),
            (Some(_), 1) => (u64::MAX >> random.u32(..64)).into(),
            (None, 0) => old.as_f64().map(|old| old * 10_f64.powf(4.0 * random.f64() - 2.0)).into(),
            _ => extreme,
        },
        Value::String(_) => text,
        Value::Array(items) if items.is_empty() => {
            json!([random.choice([extreme, text, json!({})])])
        }
        Value::Array(mut items) => {
            let [at, other] = [(); 2].map(|()| random.usize(..items.len()));
            match random.u8(..8) {
                0 => items.clear(),
                1 => items.truncate(at),
                2 => drop(items.remove(at)),
                3 => items.swap(at, other),
                4 => items.extend(vec![items[at].clone(); random.usize(..4096 / items[at].to_string().len() + 2)]),
                _ => items.insert(at, items[other].clone()),
            }
            items.into()
        }
        Value::Object(mut fields) => {
            let field = random.choice(fields.keys()).cloned().and_then(|key| fields.remove(&key));
            fields.extend(random.bool().then(|| (random_word(random, words), field.unwrap_or(extreme))));
            fields.into()
        }
    }
}
