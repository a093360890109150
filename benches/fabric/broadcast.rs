//! Broadcasts 256 kB on the grid, live from each of its 12 roots, to measure the gain of multilevel trees and the
//! accuracy of the timing.

use serde_json::Value;

use crate::support::{broadcasts, number};
use crate::{Target, report};

pub(crate) fn run() {
    let from = |root| {
        broadcasts::<2>(&format!(
            "grid --algorithm binomial,multilevel --root h{root} --sizes 256kB"
        ))
    };
    let roots: Vec<_> = (0..12).map(from).collect();
    let millis = |result: &Value| number(result, "measured_ns") / 1e6;
    for (at, name) in ["binomial", "multilevel"].into_iter().enumerate() {
        report(&format!("`{name}` (ms)"), roots.iter().map(|r| millis(&r[at])), 1, Target::None);
    }
    let gains = roots.iter().map(|[binomial, multilevel]| millis(binomial) / millis(multilevel));
    report("`multilevel`, times faster", gains, 2, Target::AtLeast(1.8));

    let all = || roots.iter().flatten();
    let error =
        |result| (number(result, "measured_ns") / number(result, "true_ns") - 1.0).abs() * 100.0;
    report("Measured time, % off the true one", all().map(error), 1, Target::AtMost(10.0));
    let faithful = all().filter(|result| result["fidelity"]["faithful"] == true).count();
    println!("\n{faithful} of {} runs were faithful.", all().count());
}
