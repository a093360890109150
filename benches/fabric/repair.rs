//! Stock iperf3 with CUBIC over a path that loses 2% each way, with end-to-end repair and without.

use crate::fabric::Fabric;
use crate::support::number;
use crate::{ROUNDS, Target, report};

pub(crate) fn run() {
    let fabrics = ["off", "dynamic"]
        .map(|segment| Fabric::up(&format!("lossy-path --set repair.segment={segment}")));
    let measure = |fabric: &Fabric| {
        let report = fabric.iperf3("h0", "h15", "--time 4 --congestion cubic").report();
        number(&report, "end.sum_received.bits_per_second") / 1e6
    };
    let rounds = [(); ROUNDS].map(|()| fabrics.each_ref().map(measure));
    report("Without repair (Mbit/s)", rounds.map(|round| round[0]), 1, Target::None);
    report("With repair (Mbit/s)", rounds.map(|round| round[1]), 1, Target::None);
    report(
        "With repair, times without",
        rounds.map(|round| round[1] / round[0]),
        2,
        Target::AtLeast(2.0),
    );
}
