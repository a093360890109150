//! Changes to a message that leave it JSON of about the right shape. Changes to its bytes would seldom get past serde.

use arbitrary::{Result, Unstructured};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

const NUMBERS: [u64; 14] =
    [0, 1, 2, 7, 8, 9, 63, 255, 256, 65_535, 65_536, u32::MAX as u64, 1 << 62, u64::MAX];
const WORDS: [&str; 24] = [
    "0s",
    "1ns",
    "1s",
    "1000000s",
    "0",
    "1",
    "1k",
    "10T",
    "unlimited",
    "1B",
    "1GB",
    "r0",
    "r8",
    "r9",
    "h0",
    "h9",
    "none",
    "credit",
    "f-pfc",
    "segment",
    "off",
    "packet",
    "down",
    "hpcc",
];

/// Returns `message` with the edits that `input` chooses. An edit is skipped if the result is no longer a `T`.
pub(crate) fn edited<T: Serialize + DeserializeOwned>(message: &T, input: &mut Unstructured) -> T {
    let mut value = serde_json::to_value(message).unwrap();
    for _ in 0..input.int_in_range(1..=4).unwrap() {
        let mut next = value.clone();
        if edit(&mut next, input).is_ok() && T::deserialize(&next).is_ok() {
            value = next;
        }
    }
    T::deserialize(&value).unwrap()
}

fn edit(value: &mut Value, input: &mut Unstructured) -> Result<()> {
    match (input.int_in_range(0..=15)?, value) {
        (15, value) => *value = Value::Null,
        (14, Value::Array(items)) => drop(items.remove(input.choose_index(items.len())?)),
        (13, Value::Array(items)) => items.push(input.choose(items)?.clone()),
        (12, Value::Array(items)) => items.reverse(),
        (11, Value::Array(items)) => items.clear(),
        (_, Value::Array(items)) => edit(input.choose_iter(items.iter_mut())?, input)?,
        (_, Value::Object(fields)) => edit(input.choose_iter(fields.values_mut())?, input)?,
        (_, Value::Bool(flag)) => *flag = !*flag,
        (_, Value::String(word)) => *word = (*input.choose(&WORDS)?).into(),
        (0, value) => *value = (*input.choose(&[-1.0, 0.5, 1e300])?).into(),
        (1, value) => *value = (*input.choose(&WORDS)?).into(),
        (2..6, value) => *value = input.arbitrary::<u8>()?.into(),
        (_, value) => *value = (*input.choose(&NUMBERS)?).into(),
    }
    Ok(())
}
