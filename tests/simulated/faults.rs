//! Links and routers that fail and come back, one case at a time.

use serde_json::{Value, json};

use crate::support::{assert_drained, number, runs, total, xorfabric};
use crate::{link, scenario};

/// One flow along a row of a 5×5 torus, whose shortest path is r0, r1, r2.
const ROW: &str = r#"
duration = "300ms"
topology = { kind = "torus", dims = [5, 5] }
routing = { algorithm = "pfnf" }
traffic = [{ name = "a", from = "h0", to = "h2", rate = "48Mbit" }]
"#;
/// Its packets in a millisecond.
const PER_MS: f64 = 4.0;

/// `target` fails by `action` at 100 ms, and is repaired at 200 ms.
fn fails(target: &str, action: &str) -> String {
    format!(
        "--set fault=[{{{target},action='{action}',at='100ms'}},{{{target},action='up',at='200ms'}}]"
    )
}

const LINK: &str = "link=['r1','r2']";

fn row<const N: usize>(arguments: &str) -> [Value; N] {
    let (_folder, file) = scenario(ROW);
    runs(&format!("{file} --sim {arguments}"))
}

/// The run's only outage, which explains all that was lost.
#[track_caller]
fn outage(run: &Value) -> &Value {
    let [outage] = &run["outages"].as_array().unwrap()[..] else { panic!("{}", run["outages"]) };
    assert_eq!(number(outage, "lost"), total(run, "lost"), "{}: {outage}", run["varied"]);
    assert_eq!((total(run, "stuck"), &run["fabric"]["deadlocked"]), (0.0, &false.into()));
    outage
}

#[test]
fn all_but_dor_route_around_a_cut_link_and_come_back_to_it() {
    let [dor, others @ ..] = row::<6>(&format!(
        "{} --vary routing.algorithm=dor,pfnf,odd-even,adaptive,ecmp,up-down",
        fails(LINK, "down")
    ));
    assert!((100e6..102e6).contains(&number(outage(&dor), "length_ns")));
    assert!(
        (total(&dor, "lost") - 100.0 * PER_MS).abs() <= 2.0 && dor["fabric"]["table_swaps"] == 0
    );
    assert!(number(outage(&dor), "unreachable_pairs") > 0.0);
    let cut =
        xorfabric("run hotspot --sim --set duration=400ms --set fault=[{link=['r1','r2']}]").stdout;
    assert!(cut.contains("though links that work still join them"), "{cut}");
    for run in others {
        let outage = outage(&run);
        assert_eq!((&outage["link"], &outage["cause"]), (&json!(["r1", "r2"]), &json!("down")));
        assert_eq!(
            ["start_ns", "detected_ns", "repaired_ns"].map(|at| number(outage, at)),
            [100e6, 100e6, 200e6]
        );
        assert!(
            number(outage, "length_ns") < 4e6 && total(&run, "lost") <= 3.0 * PER_MS,
            "{outage}"
        );
        assert_eq!(run["fabric"]["table_swaps"], 2);
        assert!((number(link(&run, "r1", "r2"), "packets") / PER_MS - 200.0).abs() < 5.0);
    }
}

#[test]
fn pfnf_needs_no_daemon_for_a_link_or_a_router() {
    for target in [LINK, "router='r1'"] {
        let late = format!("{} --set routing.reaction=50ms", fails(target, "down"));
        let [pfnf, odd_even] = row(&format!("{late} --vary routing.algorithm=pfnf,odd-even"));
        assert!(number(outage(&pfnf), "lost") <= 2.0, "{target}: {}", outage(&pfnf));
        assert!((number(outage(&odd_even), "lost") / PER_MS - 50.0).abs() < 1.0);
    }
}

#[test]
fn hellos_find_a_black_hole_and_its_repair() {
    let timed = format!(
        "{} --set routing.hello=5ms --set routing.hello_misses=3",
        fails(LINK, "blackhole")
    );
    for run in row::<4>(&format!(
        "{timed} --vary routing.algorithm=pfnf,up-down --vary flow_control.kind=pfc,credit"
    )) {
        // A link with a frame now and then gets no hello, and may have missed one interval already.
        assert!([110e6, 115e6].contains(&number(outage(&run), "detected_ns")));
        // What came for the link while it was only suspected has waited for the new tables.
        assert!(
            total(&run, "lost") <= 15.0 * PER_MS + 1.0 && number(outage(&run), "length_ns") < 20e6
        );
        assert_eq!(
            (&run["fabric"]["table_swaps"], &link(&run, "r1", "r2")["health"]),
            (&2.into(), &"up".into())
        );
    }
    let [deaf] = row(&format!("{} --set routing.hello=0s", fails(LINK, "blackhole")));
    assert_eq!(
        (&outage(&deaf)["detected_ns"], number(outage(&deaf), "length_ns")),
        (&Value::Null, 100e6)
    );
}

#[test]
fn a_black_hole_is_one_outage_however_short_and_whatever_the_daemon_does() {
    let hole = format!("{} --set routing.hello=5ms", fails(LINK, "blackhole"));
    for run in row::<10>(&format!(
        "{hole} --vary fault.1.at=101ms,115.1ms,116ms,119.9ms,130ms --vary routing.reaction=1ms,10s"
    )) {
        assert!(number(outage(&run), "length_ns") < 36e6, "{}", outage(&run));
    }
}

#[test]
fn a_resume_that_a_short_black_hole_has_swallowed_is_made_up_for() {
    // r2 keeps pausing r1, since the link to h2 is slow.
    let paused = "--set routing={algorithm='dor',hello='20ms'} --set topology.link=[{ends=['r2','h2'],rate='40M'}] \
        --set flow_control.xoff=20kB --set adapter.buffer=20kB";
    let hole = format!("{paused} {} --set fault.1.at=120ms", fails(LINK, "blackhole"));
    for run in row::<4>(&format!("{hole} --vary fault.0.at=100ms,101ms,102ms,103ms")) {
        assert!(number(&run, "traffic.a.latency_ns.max") < 100e6, "{}", run["traffic"]);
    }
}

#[test]
fn each_fault_waits_its_own_reaction_and_is_charged_with_its_holds() {
    let two = "--set fault=[{link=['r6','r7'],at='100ms'},{link=['r16','r17'],at='109ms'},{link=['r6','r7'],action='up',at='200ms'}]";
    let slow = "--set topology.link=[{ends=['r2','h2'],rate='40M'}] --set adapter.buffer=20kB --set flow_control.xoff=6kB";
    let [run] = row(&format!("{two} {slow} --set routing.reaction=10ms"));
    let outages = run["outages"].as_array().unwrap();
    assert!(outages.iter().all(|outage| number(outage, "length_ns") > 10e6 && outage["lost"] == 0));
    assert_eq!(
        outages.iter().map(|outage| number(outage, "held_ns")).sum::<f64>(),
        number(&run, "fabric.held_ns")
    );
    assert!(outages.iter().all(|outage| number(outage, "refused") > 0.0), "{outages:?}");
}

#[test]
fn a_drain_that_cannot_end_does_not_stop_the_fabric() {
    // Nothing finds the black hole, so what waits for its credits waits for good.
    let faults = "--set fault=[{link=['r1','r2'],action='blackhole',at='10ms'},{link=['r16','r17'],at='100ms'}]";
    let flows = "--set traffic=[{name='a',from='h0',to='h2',load=0.5},{name='b',from='h20',to='h21',load=0.1}]";
    let [run] =
        row(&format!("{faults} {flows} --set routing.hello=0s --set flow_control.kind=credit"));
    assert_eq!(number(&run, "traffic.b.delivered"), number(&run, "traffic.b.offered"));
    assert!(number(&run, "traffic.a.stuck") > 0.0 && run["fabric"]["table_swaps"] == 0);
}

#[test]
fn packets_for_a_dead_router_do_not_circle_it_until_their_ttl_ends() {
    let [run] = row(&format!("{} --set routing.reaction=50ms", fails("router='r2'", "down")));
    assert!(
        number(outage(&run), "length_ns") < 53e6 && run["fabric"]["drops"]["ttl"] == 0,
        "{}",
        run["fabric"]
    );
}

#[test]
fn hellos_go_only_on_silent_links_and_a_lossy_link_is_no_fault() {
    let lossy = "--set topology.link=[{ends=['r1','r2'],loss=1}] --set routing.hello=10ms";
    let [run] = row(lossy);
    let hellos = |from, to| number(link(&run, from, to), "control_frames");
    assert_eq!([hellos("r0", "r1"), hellos("r1", "r0"), hellos("h7", "r7")], [0.0, 30.0, 30.0]);
    assert_eq!(
        (&run["outages"], number(&run, "fabric.drops.link_loss")),
        (&json!([]), total(&run, "offered"))
    );

    // One that loses hellos too is a black hole, which no fault has announced.
    let [run] = row("--set topology.link=[{ends=['r1','r2'],loss=1,loss_control=true}]");
    assert!(run["outages"][0]["cause"] == "silence" && total(&run, "lost") < 10.0 * PER_MS);
    let [quiet] = row("");
    assert_eq!(quiet["fabric"]["hello_frames"], 0);
}

#[test]
fn what_waits_for_a_suspected_link_is_delivered_if_it_comes_back() {
    // The line has no other way. It is suspected at 140 ms, and would be given up at 300 ms.
    let line = format!(
        "--set topology={{kind='mesh',dims=[3]}} --set routing.hello=10ms {}",
        fails(LINK, "blackhole")
    );
    for run in
        row::<2>(&format!("{line} --set adapter.buffer=1MB --vary routing.algorithm=dor,up-down"))
    {
        assert!((number(outage(&run), "lost") / PER_MS - 40.0).abs() < 1.0, "{}", outage(&run));
        assert_eq!((total(&run, "refused"), &run["fabric"]["table_swaps"]), (0.0, &0.into()));
    }
}

#[test]
fn a_partition_is_reported_and_the_rest_keeps_running() {
    let (_folder, file) = scenario(
        r#"duration = "300ms"
        topology = { kind = "torus", dims = [6] }
        fault = [{ link = ["r0", "r1"], at = "100ms" }, { link = ["r2", "r3"], action = "blackhole", at = "150ms" }]
        traffic = [{ name = "across", from = "h0", to = "h2", load = 0.4 }, { name = "within", from = "h0", to = "h5", load = 0.4 }]"#,
    );
    let check = xorfabric(&format!("check {file} --json")).with_code(0);
    assert_eq!(
        ["unreachable_pairs", "state_count"].map(|key| number(&check.json(), key)),
        [16.0, 3.0]
    );
    assert!(check.stderr.contains("partitioned"), "{}", check.stderr);

    let [run] = runs(&format!("{file} --sim"));
    assert_eq!(number(&run, "traffic.within.delivered"), number(&run, "traffic.within.offered"));
    assert_eq!((number(&run, "fabric.unreachable_pairs"), total(&run, "stuck")), (16.0, 0.0));
    let [first, second] = [0, 1].map(|index| &run["outages"][index]);
    assert!(
        first["length_ns"].is_u64()
            && second["length_ns"].is_null()
            && second["unreachable_pairs"] == 16
    );
    assert_eq!(number(first, "lost") + number(second, "lost"), total(&run, "lost"));
    insta::assert_snapshot!(xorfabric(&format!("run {file} --sim")).with_code(0).stdout);
}

#[test]
fn hosts_on_a_router_that_is_down_from_the_start_take_no_part() {
    let dead = "torus-load --sim --set duration=1ms --set warmup=0s --set fault=[{router='r1'}] --set routing.algorithm=auto";
    for run in runs::<2>(&format!("{dead} --vary traffic.all.pattern=uniform,transpose")) {
        assert_drained(&run);
        let is_uniform = run["varied"]["traffic.all.pattern"] == "uniform";
        assert_eq!(
            [("h1", "r1"), ("h8", "r8")].map(|(h, r)| link(&run, h, r)["packets"] != 0),
            [false, is_uniform]
        );
        assert_eq!(
            (&run["outages"][0]["router"], &run["outages"][0]["length_ns"]),
            (&"r1".into(), &0.into())
        );
    }
}

#[test]
fn check_proves_every_state_that_the_faults_reach() {
    // Without one of its links the ring is a line, on which shortest paths are safe.
    let ring = "check torus-load --set topology.dims=[5] --set traffic.all.pattern=uniform --set routing.algorithm=shortest";
    xorfabric(&format!("{ring} --set fault=[{{link=['r0','r1']}}]")).with_code(0);
    let repaired = xorfabric(&format!(
        "{ring} --set fault=[{{link=['r0','r1']}},{{link=['r0','r1'],action='up',at='7ms'}}]"
    ));
    assert!(repaired.with_code(4).stderr.contains("can deadlock after the fault at 7ms: r"));
}

#[test]
fn a_coded_link_or_its_decoding_path_may_fail_in_the_middle_of_a_group() {
    for (target, action) in
        [("link=['r2','r7']", "down"), ("link=['r1','r6']", "down"), ("router='r6'", "blackhole")]
    {
        let coded = "hotspot --sim --set duration=300ms --set warmup=0s --set coding={drain='xor',greedy=true} --set routing.algorithm=pfnf";
        let flows = "--set traffic=[{name='a',from='h2',to='h7',rate='150M'}] --set topology.host_rate=200M";
        let [run] = runs(&format!("{coded} {flows} {}", fails(target, action)));
        assert!(
            number(&run, "fabric.coded_packets") > 300.0
                && total(&run, "corrupt") + total(&run, "stuck") == 0.0
        );
        let outage = &run["outages"][0];
        assert!(total(&run, "lost") < 60.0 && number(outage, "length_ns") < 60e6, "{outage}");
    }
}

#[test]
fn a_mistake_in_a_fault_names_its_line() {
    for (fault, message) in [
        ("link = ['r0', 'r2']", ":7: fault[0].link: there is no link between r0 and r2"),
        ("link = ['r0']", ":7: fault[0].link: a link has two ends"),
        ("router = 'h1'", ":7: fault[0].router: h1 is not a router"),
        ("router = 'r25'", ":7: fault[0].router: there is no node `r25`"),
        ("at = '1s'", "fault[0]: a fault hits one link or one router"),
        ("router = 'r1'\naction = 'black-hole'", "did you mean `blackhole`?"),
    ] {
        let (_folder, file) = scenario(&format!("{ROW}[[fault]]\n{fault}"));
        let stderr = xorfabric(&format!("check {file}")).with_code(2).stderr;
        assert!(stderr.contains(message), "{stderr}");
    }
}
