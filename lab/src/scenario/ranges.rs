//! Ranges among the values of `--vary`: `1..8`, `0.1..0.9:0.1` or `10G..100G:10G`.

/// The most digits in a number, with which all arithmetic here is exact.
const MOST_DIGITS: usize = 18;

/// A decimal number and its unit, as written.
struct Quantity<'a> {
    whole: &'a str,
    decimals: &'a str,
    unit: &'a str,
}

impl<'a> Quantity<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let number = text.trim().trim_end_matches(char::is_alphabetic);
        let unit = &text.trim()[number.len()..];
        let (whole, decimals) = number.trim().split_once('.').unwrap_or((number.trim(), ""));
        let is_digits = |part: &str| {
            part.len() <= MOST_DIGITS && part.bytes().all(|byte| byte.is_ascii_digit())
        };
        (!whole.is_empty() && is_digits(whole) && is_digits(decimals)).then_some(Self {
            whole,
            decimals,
            unit,
        })
    }

    /// Returns the number times 10 to the power of `places`.
    fn shifted(&self, places: usize) -> u128 {
        format!("{}{:0<places$}", self.whole, self.decimals).parse().unwrap_or_default()
    }
}

/// Returns the values that `text` stands for: itself, unless it is a range. A range includes both its ends, and gives
/// at most one value more than `most`. The error is a cause.
pub(super) fn expand(text: &str, most: usize) -> Result<Vec<String>, &'static str> {
    let Some((first, rest)) =
        text.split_once("..").and_then(|(first, rest)| Some((Quantity::parse(first)?, rest)))
    else {
        return Ok(vec![text.into()]);
    };
    let (last, step) = rest.split_once(':').map_or((rest, None), |(last, step)| (last, Some(step)));
    let last = Quantity::parse(last).ok_or("a range must end in a number")?;
    let step = match step {
        Some(step) => Quantity::parse(step).ok_or("a range's step must be a number")?,
        None if first.decimals.is_empty() && last.decimals.is_empty() => {
            Quantity { whole: "1", decimals: "", unit: first.unit }
        }
        None => return Err("a range of fractions needs a step"),
    };
    let unit = first.unit;
    if last.unit != unit || step.unit != unit {
        return Err("a range's ends and its step must have the same unit");
    }
    let places = first.decimals.len().max(last.decimals.len()).max(step.decimals.len());
    let [first, last, step] = [first, last, step].map(|number| number.shifted(places));
    if step == 0 || last < first {
        return Err("a range must count up");
    }
    let scale = 10u128.pow(places as u32);
    let written = |number: u128| {
        let decimals = format!("{:0places$}", number % scale);
        match decimals.trim_end_matches('0') {
            // Without a unit, all values of a range of fractions are fractions, so that they have one type in results.
            "" if places > 0 && unit.is_empty() => format!("{}.0", number / scale),
            "" => format!("{}{unit}", number / scale),
            decimals => format!("{}.{decimals}{unit}", number / scale),
        }
    };
    let numbers = std::iter::successors(Some(first), |number| Some(number + step));
    Ok(numbers.take_while(|&number| number <= last).take(most + 1).map(written).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_has_both_ends_and_exact_decimals() {
        for (text, values) in [
            ("1..4", "1 2 3 4"),
            ("0.1..0.4:0.1", "0.1 0.2 0.3 0.4"),
            ("0.5..1:0.25", "0.5 0.75 1.0"),
            ("10G..45G:10G", "10G 20G 30G 40G"),
            ("1ms .. 2ms : 0.5ms", "1ms 1.5ms 2ms"),
            ("7..7", "7"),
            ("../sizes.txt", "../sizes.txt"),
            ("h1-h4", "h1-h4"),
        ] {
            assert_eq!(expand(text, 100).unwrap().join(" "), values);
        }
        assert_eq!(expand("0..999999999999999999", 100).unwrap().len(), 101);
        for bad in ["4..1", "1..4:0", "0.1..0.9", "1ms..1s", "1..", "1..4:x", "1...4"] {
            assert!(expand(bad, 100).is_err(), "{bad}");
        }
    }
}
