//! What holds for every mix of topology, routing, flow control, coding, repair, rate control, faults and packet
//! sizes, under overload. The cases are seeded, and `XORFABRIC_CASES` asks for more of them.

mod draw;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::Value;

use self::draw::{Drawn, draw};
use crate::support::{number, total, xorfabric};
use crate::{case_count, scenario};

/// Why a combination may be refused: words of the message.
const REFUSALS: [&str; 3] =
    ["802.1Q has", "two paths that share no link", "the tables of `shortest` can deadlock"];
const MOST_REFUSED: f64 = 0.05;
const MOST_SHOWN: usize = 20;

/// The first thing that is wrong with a `run`.
fn flaw(drawn: &Drawn, run: &Value) -> Option<&'static str> {
    let fabric = |field: &str| number(run, &format!("fabric.{field}"));
    let adds_up = |traffic: &Value| {
        let sum = |fields: &[&str]| fields.iter().map(|field| number(traffic, field)).sum::<f64>();
        sum(&["offered"]) == sum(&["refused", "sent"])
            && sum(&["sent"]) == sum(&["delivered", "lost", "stuck"])
    };
    let mut traffic = run["traffic"].as_object().unwrap().values();
    let has_flows = traffic.clone().any(|traffic| traffic["flows"].is_object());
    let drops =
        run["fabric"]["drops"].as_object().unwrap().values().map(|count| count.as_f64().unwrap());
    // Of these two, neither takes a host's packet with it.
    let dropped = drops.sum::<f64>() - fabric("drops.control_loss") - fabric("drops.duplicate");
    let own_frames =
        ["recovery_packets", "repair_packets", "feedback_packets", "icmp_packets"].map(fabric);
    let is_plain =
        own_frames == [0.0; 4] && !has_flows && run["scenario"]["repair"]["segment"] == "off";
    let lost = total(run, "lost");

    let rules = [
        (traffic.clone().all(adds_up), "the packets do not add up"),
        (total(run, "corrupt") == 0.0, "a packet is corrupt"),
        (total(run, "duplicated") == 0.0, "a packet came twice"),
        (run["fabric"]["deadlocked"] == false, "it deadlocked"),
        (total(run, "stuck") == 0.0, "packets are stuck"),
        (
            traffic.clone().all(|traffic| {
                traffic["collective"]["completion_ns"]["unfinished"].as_u64().unwrap_or(0) == 0
            }),
            "a round did not finish",
        ),
        (
            traffic.all(|traffic| traffic["flows"]["unfinished"].as_u64().unwrap_or(0) == 0),
            "a flow did not finish",
        ),
        // The drain ends early only once every frame is back in the pool.
        (fabric("elapsed_ns") < drawn.end_ns as f64, "a frame never came back to the pool"),
        (lost <= dropped + fabric("trimmed_packets"), "a packet was lost for no counted reason"),
        (lost == dropped || !is_plain, "more drops were counted than packets lost"),
        (
            fabric("drops.malformed") + fabric("drops.unsupported") + fabric("drops.mtu") == 0.0,
            "a node refused another's frame",
        ),
        (!drawn.is_lossless || dropped == 0.0, "a lossless fabric dropped a packet"),
    ];
    rules.into_iter().find(|(holds, _)| !holds).map(|(_, flaw)| flaw)
}

/// Returns whether the scenario in `file` gives this `run` again on several threads, and in every other `case` with its
/// payloads stored and checked.
fn is_the_same_on_threads(file: &str, run: &Value, case: u64) -> bool {
    let routers = run["links"].as_array().unwrap().iter().filter_map(|link| link["from"].as_str());
    let routers = BTreeSet::from_iter(routers.filter(|node| node.starts_with('r')));
    let (threads, payloads) =
        (routers.len().clamp(1, 2 + case as usize % 3), case.is_multiple_of(2));
    let flags = format!("--set engine.threads={threads} --set engine.payloads={payloads}");
    let mut other = xorfabric(&format!("run {file} --sim --json {flags}")).with_code(0).json();
    other["runs"][0]["scenario"]["engine"] = run["scenario"]["engine"].clone();
    other["runs"][0] == *run
}

/// Gives the run, or why it was rightly refused; or else what is wrong.
fn play(drawn: &Drawn, case: u64) -> Result<Result<Value, &'static str>, String> {
    let (_folder, file) = scenario(&drawn.text);
    let ended = xorfabric(&format!("run {file} --sim --json"));
    if ended.code == Some(0) {
        let run = ended.json()["runs"][0].take();
        let other =
            || (!is_the_same_on_threads(&file, &run, case)).then_some("threads changed the result");
        return flaw(drawn, &run).or_else(other).map_or(Ok(Ok(run)), |flaw| Err(flaw.into()));
    }
    let check = xorfabric(&format!("check {file}"));
    let reason = REFUSALS.into_iter().find(|words| check.stderr.contains(words));
    reason
        .filter(|_| check.code == ended.code && check.stderr.contains("help:"))
        .map(Err)
        .ok_or(ended.stderr)
}

#[test]
fn no_combination_loses_corrupts_or_keeps_what_it_should_not() {
    let (count, next) = (case_count(200) as u64, AtomicU64::new(0));
    let work = || {
        let (mut seen, mut failures) = (Vec::new(), Vec::new());
        while let case = next.fetch_add(1, Ordering::Relaxed)
            && case < count
        {
            let drawn = draw(case);
            match play(&drawn, case) {
                Ok(Ok(run)) => {
                    let counters = [
                        "pause_frames",
                        "credit_frames",
                        "coded_packets",
                        "repaired_packets",
                        "feedback_packets",
                        "refused",
                        "trimmed_packets",
                        "combined_packets",
                    ];
                    seen.extend(Some("parity").filter(|_| run["scenario"]["repair"]["paths"] != 1));
                    seen.extend(counters.into_iter().filter(|counter| run["fabric"][counter] != 0));
                    seen.extend(Some("lossless").filter(|_| drawn.is_lossless));
                }
                Ok(Err(reason)) => seen.push(reason),
                Err(flaw) => failures.push(format!(
                    "# Case {case}: {}\n{}",
                    flaw.trim().replace('\n', "\n# "),
                    drawn.text
                )),
            }
        }
        (seen, failures)
    };
    let (mut seen, mut failures) = (BTreeMap::<_, f64>::new(), Vec::new());
    std::thread::scope(|scope| {
        let workers = Vec::from_iter(
            (0..std::thread::available_parallelism().unwrap().get()).map(|_| scope.spawn(work)),
        );
        for (own, failed) in workers.into_iter().map(|worker| worker.join().unwrap()) {
            own.into_iter().for_each(|what| *seen.entry(what).or_default() += 1.0 / count as f64);
            failures.extend(failed);
        }
    });
    println!("The shares of {count} cases: {seen:#.3?}");
    failures
        .iter()
        .filter_map(|failure| failure.lines().next())
        .for_each(|flaw| println!("{flaw}"));
    let shown = failures.iter().take(MOST_SHOWN).cloned().collect::<Vec<_>>().join("\n");
    assert!(
        failures.is_empty(),
        "{} cases failed. `run --sim` repeats each of these:\n\n{shown}",
        failures.len()
    );

    let refused: f64 = REFUSALS.iter().filter_map(|reason| seen.remove(reason)).sum();
    assert!(refused <= MOST_REFUSED, "{refused} of the cases were refused");
    assert!(
        seen.len() == 10 && seen.values().all(|&share| share > 0.02),
        "a mechanism was hardly at work"
    );
}
