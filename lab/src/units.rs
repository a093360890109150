//! Figures for people to read: three digits and a unit.

fn scaled(value: f64, units: &[&str]) -> String {
    // 999.5 would round to four digits.
    let power = (0..units.len() as i32)
        .find(|&p| value < 999.5 * 1000f64.powi(p))
        .unwrap_or(units.len() as i32 - 1);
    let value = value / 1000f64.powi(power);
    let decimals =
        if power == 0 { 0 } else { usize::from(value < 99.95) + usize::from(value < 9.995) };
    format!("{value:.decimals$} {}", units[power as usize])
}

pub(crate) fn time(nanos: u64) -> String {
    scaled(nanos as f64, &["ns", "us", "ms", "s"])
}

pub(crate) fn rate(bps: f64) -> String {
    scaled(bps, &["bit/s", "kbit/s", "Mbit/s", "Gbit/s", "Tbit/s"])
}

pub(crate) fn size(bytes: u64) -> String {
    scaled(bytes as f64, &["B", "kB", "MB", "GB", "TB"])
}

/// Returns a `count` with its `noun`, which is in the plural unless there is one.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    #[test]
    fn three_digits_at_every_scale() {
        let found =
            [0, 999, 1000, 9996, 20_450_000, 999_600_000, 5_000_000_000_000].map(super::time);
        assert_eq!(found, ["0 ns", "999 ns", "1.00 us", "10.0 us", "20.4 ms", "1.00 s", "5000 s"]);
    }
}
