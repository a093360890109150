//! The axes of charts: their range, ticks and units.

/// What an axis measures. Values are in the units of a result.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unit {
    Nanoseconds,
    Bytes,
    BitsPerSecond,
    Share,
    Factor,
}

impl Unit {
    /// Returns the suffix that the name of a CSV column in this unit has.
    pub(super) fn suffix(self) -> &'static str {
        match self {
            Self::Nanoseconds => "_ns",
            Self::Bytes => "_bytes",
            Self::BitsPerSecond => "_bps",
            Self::Share | Self::Factor => "",
        }
    }

    /// Returns the multiple of this unit in which `value` is best written, and the multiple's name.
    fn multiple(self, value: f64) -> (f64, &'static str) {
        let names = match self {
            Self::Nanoseconds => ["ns", "µs", "ms", "s"],
            Self::Bytes => ["B", "kB", "MB", "GB"],
            Self::BitsPerSecond => ["bit/s", "kbit/s", "Mbit/s", "Gbit/s"],
            Self::Share => return (0.01, "%"),
            Self::Factor => return (1.0, ""),
        };
        let power = (1..4).take_while(|&power| value >= 0.999 * 1000f64.powi(power)).count();
        (1000f64.powi(power as i32), names[power])
    }
}

#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub(super) title: &'static str,
    /// The name of the axis's CSV column, without the unit.
    pub(super) column: &'static str,
    pub(super) unit: Unit,
    pub(super) is_log: bool,
}

pub(super) const LATENCY: Axis = Axis::log("One-way latency", "latency", Unit::Nanoseconds);
pub(super) const THROUGHPUT: Axis = Axis::linear("Throughput", "throughput", Unit::BitsPerSecond);

/// An axis that has been fitted to its values.
pub(super) struct Scale {
    is_log: bool,
    ends: [f64; 2],
    pub(super) title: String,
    /// The value and label of each tick. A tick without a label is minor.
    pub(super) ticks: Vec<(f64, Option<String>)>,
}

/// Formats `value` without the stray digits that binary fractions add.
fn plain(value: f64) -> String {
    format!("{value:.5e}").parse().unwrap_or(value).to_string()
}

impl Axis {
    pub(super) const fn linear(title: &'static str, column: &'static str, unit: Unit) -> Self {
        Self { title, column, unit, is_log: false }
    }

    pub(super) const fn log(title: &'static str, column: &'static str, unit: Unit) -> Self {
        Self { title, column, unit, is_log: true }
    }

    pub(super) fn can_show(self, value: f64) -> bool {
        (if self.is_log { 1e-15 } else { 0.0 }..1e30).contains(&value)
    }

    /// Fits the axis to `values`. A linear axis starts at zero. There must be some values, and
    /// `can_show` must hold for all.
    pub(super) fn fit(self, values: impl Iterator<Item = f64>) -> Scale {
        let [low, high] =
            values.fold([f64::MAX, 0.0], |[low, high], value| [low.min(value), high.max(value)]);
        if self.is_log { self.fit_log(low, high) } else { self.fit_linear(high) }
    }

    fn fit_linear(self, high: f64) -> Scale {
        let high = if high > 1e-15 { high } else { 1.0 };
        let decade = libm::exp10(libm::log10(high / 6.0).floor());
        let step = [1.0, 2.0, 5.0]
            .map(|step| step * decade)
            .into_iter()
            .find(|step| high / step <= 6.0)
            .unwrap_or(10.0 * decade);
        let (count, (multiple, name)) = ((high / step - 1e-3).ceil(), self.unit.multiple(high));
        let tick = |at: u32| (f64::from(at) * step, Some(plain(f64::from(at) * step / multiple)));
        let title =
            if name.is_empty() { self.title.into() } else { format!("{} ({name})", self.title) };
        Scale {
            is_log: false,
            ends: [0.0, count * step],
            title,
            ticks: (0..=count as u32).map(tick).collect(),
        }
    }

    fn fit_log(self, low: f64, high: f64) -> Scale {
        let decades = libm::log10(low).floor() as i32 - 1..=libm::log10(high).floor() as i32 + 1;
        let all: Vec<_> =
            decades.flat_map(|power| (1..10).map(move |digit| (digit, power))).collect();
        let value = |&(digit, power): &(u8, i32)| f64::from(digit) * libm::exp10(power.into());
        let round = || all.iter().filter(|tick| [1, 2, 5].contains(&tick.0)).map(value);
        let first = round().rfind(|&tick| tick <= low * 1.0001).unwrap_or(low);
        let last =
            round().find(|&tick| tick >= high * 0.9999 && tick > first).unwrap_or(high * 2.0);
        let span = libm::log10(last / first);
        let tick = |tick @ &(digit, power): &(u8, i32)| {
            let (multiple, name) = self.unit.multiple(value(tick));
            let has_label = match digit {
                1 => power % (span as i32 / 8 + 1) == 0,
                2 | 5 => span <= 2.5,
                _ => span <= 0.5,
            };
            let gap = if matches!(self.unit, Unit::Share | Unit::Factor) { "" } else { " " };
            (
                value(tick),
                has_label.then(|| format!("{}{gap}{name}", plain(value(tick) / multiple))),
            )
        };
        let ticks =
            all.iter().map(tick).filter(|tick| (first * 0.9999..=last * 1.0001).contains(&tick.0));
        Scale {
            is_log: true,
            ends: [first, last],
            title: format!("{} (log scale)", self.title),
            ticks: ticks.collect(),
        }
    }
}

impl Scale {
    /// Returns how far along the axis `value` lies, from 0 to 1.
    pub(super) fn share(&self, value: f64) -> f64 {
        let [low, high] = self.ends;
        if self.is_log { libm::log(value / low) / libm::log(high / low) } else { value / high }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(unit: Unit, is_log: bool, values: &[f64]) -> String {
        let scale = Axis { title: "X", column: "x", unit, is_log }.fit(values.iter().copied());
        assert!(values.iter().all(|&value| (-0.001..=1.001).contains(&scale.share(value))));
        let labels: Vec<_> = scale.ticks.into_iter().filter_map(|tick| tick.1).collect();
        format!("{}: {}", scale.title, labels.join(", "))
    }

    #[test]
    fn ticks_are_round_and_have_their_unit() {
        assert_eq!(labels(Unit::Bytes, false, &[5.0, 96e3]), "X (kB): 0, 20, 40, 60, 80, 100");
        assert_eq!(labels(Unit::Share, false, &[0.3]), "X (%): 0, 5, 10, 15, 20, 25, 30");
        assert_eq!(labels(Unit::Factor, false, &[0.0]), "X: 0, 0.2, 0.4, 0.6, 0.8, 1");
        assert_eq!(labels(Unit::Share, true, &[1.0, 3e-4]), "X (log scale): 0.1%, 1%, 10%, 100%");
        assert_eq!(
            labels(Unit::Nanoseconds, true, &[3e5, 2e6]),
            "X (log scale): 200 µs, 500 µs, 1 ms, 2 ms"
        );
        assert_eq!(labels(Unit::Factor, true, &[1.0]), "X (log scale): 1, 2");
    }
}
