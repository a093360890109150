//! A default follows the link or the path that it governs, so a fault or an unusual link changes nothing elsewhere.

use serde_json::Value;

use crate::support::{assert_lossless, number, runs, total, xorfabric};
use crate::{link, scenario, scenario_with};

/// Four leaves. `busy` congests a host of the third from the fourth, and never meets the first two.
const LEAF_SPINE: &str = "duration = '300us'\n\
    topology = { kind = 'leaf-spine', leaves = 4, spines = 2, hosts_per_router = 4, rate = '400G', delay = '1us' }\n\
    traffic = [{ name = 'busy', from = ['h9', 'h12', 'h13', 'h14'], to = 'h8', flows = { size = '2MB' } }]";

const MECHANISMS: [&str; 8] = [
    "rate_control.algorithm=dcqcn",
    "rate_control.algorithm=hpcc",
    "rate_control.algorithm=timely",
    "rate_control.algorithm=cmdpd",
    "flow_control.kind=f-pfc",
    "flow_control.kind=credit",
    "routing.algorithm=adaptive",
    "routing={algorithm='adaptive',granularity='flowlet'}",
];

fn measured(run: &Value) -> [&Value; 2] {
    [&run["traffic"]["busy"]["latency_ns"], &run["traffic"]["busy"]["flows"]]
}

#[test]
fn an_unusual_link_changes_nothing_for_traffic_that_avoids_it() {
    let (_folder, file) = scenario(LEAF_SPINE);
    let links = "[],[{ends=['r0','r4'],rate='10G'}],[{ends=['r0','r4'],delay='1ms'}],\
        [{ends=['h0','r0'],rate='1.6T',loss=0.1}]";
    for mechanism in MECHANISMS {
        let all =
            runs::<4>(&format!("{file} --sim --set {mechanism} --vary topology.link={links}"));
        assert!(all.iter().all(|run| measured(run) == measured(&all[0])), "{mechanism}");
    }
}

#[test]
fn a_long_path_gets_the_window_and_the_buffers_that_it_needs() {
    let (_folder, file) = scenario(
        "duration = '40ms'\nwarmup = '20ms'\n\
         topology = { kind = 'mesh', dims = [4], rate = '10G', delay = '1us', link = [{ ends = ['r2', 'r3'], delay = '500us' }] }\n\
         traffic = [{ name = 'far', from = 'h1', to = 'h3', flows = { size = '50MB' } }]",
    );
    let mechanisms =
        "--vary rate_control.algorithm=none,cmdpd,hpcc --vary flow_control.kind=pfc,credit";
    for run in runs::<6>(&format!("{file} --sim {mechanisms}")) {
        assert_lossless(&run);
        assert!(total(&run, "throughput_bps") > 8e9, "{}", run["varied"]);
        // The default differs from port to port, so the result names no single one.
        assert!(run["scenario"]["flow_control"]["buffer"].is_null());
    }
}

#[test]
fn nothing_changes_before_a_fault() {
    let (_folder, file) = scenario(
        "duration = '200us'\ndrain_timeout = '1ns'\nreport.intervals = 10\n\
         topology = { kind = 'torus', dims = [4, 5], rate = '10G', delay = '100ns' }\n\
         traffic = [{ name = 'all', pattern = 'uniform', load = 0.9, arrivals = 'poisson' },\
           { name = 'flows', pattern = 'permutation', flows = { size = '100kB' } }]",
    );
    let faults = "[],[{link=['r0','r1'],at='199us'}],[{router='r5',action='blackhole',at='199us'}]";
    for mechanism in MECHANISMS {
        let all = runs::<3>(&format!("{file} --sim --set {mechanism} --vary fault={faults}"));
        let before = |run: &Value| {
            let series = run["timeline"]["traffic"][0]["throughput_bps"].as_array().unwrap();
            (series[..9].to_vec(), run["scenario"]["routing"].clone())
        };
        assert!(all.iter().all(|run| before(run) == before(&all[0])), "{mechanism}");
    }
}

#[test]
fn auto_reroutes_every_pair_that_is_still_connected_and_keeps_their_order() {
    let (_folder, file) = scenario(
        "duration = '600us'\nwarmup = '300us'\n\
         traffic = [{ name = 'all', pattern = 'uniform', load = 0.2, arrivals = 'poisson', start = '300us' }]\n\
         [topology]\nkind = 'torus'\nrate = '10G'\ndelay = '100ns'",
    );
    let faults = "[{link=['r1','r2'],at='1us'}],[{link=['r1','r2'],action='blackhole',at='1us'}],\
        [{link=['r0','r1']},{link=['r2','r3'],at='50us'}]";
    for shape in ["dims=[4,4]", "dims=[5,3,4]", "dims=[6,4] --set topology.kind=mesh"] {
        for run in runs::<3>(&format!("{file} --sim --set topology.{shape} --vary fault={faults}"))
        {
            assert_eq!(run["scenario"]["routing"]["algorithm"], "dor");
            assert_eq!(run["fabric"]["unreachable_pairs"], 0, "{shape}");
            assert_eq!(total(&run, "delivered"), total(&run, "offered"), "{shape}");
            assert_eq!(total(&run, "reordered"), 0.0, "{shape}");
        }
    }
}

/// A 4×4 torus on which h0 sends to h5.
const TORUS: &str = "duration = '3ms'\n\
    topology = { kind = 'torus', dims = [4, 4], rate = '10G', delay = '1us' }\n\
    traffic = [{ name = 'a', from = 'h0', to = 'h5', load = 0.5 }]";

#[test]
fn an_idle_long_link_does_not_lengthen_an_outage() {
    let (_folder, file) = scenario(TORUS);
    let [usual, long] = runs(&format!(
        "{file} --sim --set fault=[{{link=['r0','r1'],at='1ms'}}] \
         --vary topology.link=[],[{{ends=['r10','r11'],delay='1ms'}}]"
    ));
    assert!(number(&usual, "fabric.held_ns") > 0.0);
    assert_eq!(usual["fabric"]["held_ns"], long["fabric"]["held_ns"]);
    assert_eq!(usual["traffic"], long["traffic"]);
}

#[test]
fn adaptive_routing_keeps_off_a_long_link_while_another_path_is_free() {
    let (_folder, file) = scenario(TORUS);
    for ends in ["['r0','r1']", "['r4','r5']"] {
        let long = format!("--set topology.link=[{{ends={ends},delay='1ms'}}]");
        for run in runs::<2>(&format!("{file} --sim {long} --vary routing.algorithm=adaptive,pfnf"))
        {
            assert!(number(&run, "traffic.a.latency_ns.max") < 10_000.0, "{ends}");
        }
    }
}

#[test]
fn a_constant_source_does_not_queue_for_itself_at_a_narrow_link() {
    let (_folder, file) = scenario(TORUS);
    let narrow = "--set topology.link=[{ends=['h5','r5'],rate='1G'}] --set traffic.a.load=0.097";
    let [run] = runs(&format!("{file} --sim {narrow}"));
    let latency = |figure: &str| number(&run["traffic"]["a"]["latency_ns"], figure);
    assert!(latency("max") < latency("mean") + 2.0);
}

#[test]
fn a_named_dimension_order_keeps_its_paths_unless_it_is_asked_to_reroute() {
    let cut = "check hotspot --json --set fault=[{link=['r1','r2']}]";
    let pairs = |flags| {
        xorfabric(&format!("{cut} {flags}")).with_code(0).json()["unreachable_pairs"].take()
    };
    assert_eq!([pairs(""), pairs("--set routing.reroute=true")], [30, 0]);
}

#[test]
fn a_latency_of_anynet_holds_in_one_direction() {
    let (_folder, file) = scenario_with(
        "topology = { kind = 'file', path = 'net', rate = '10G', delay = '1us' }\nduration = '1ms'\n\
         traffic = [{ name = 'out', from = 'h0', to = 'h1', load = 0.1 }, { name = 'back', from = 'h1', to = 'h0', load = 0.1 }]",
        &[("net", "router 0 node 0 router 1 25\nrouter 1 node 1 3\n")],
    );
    let [run] = runs(&format!("{file} --sim"));
    let fixed = |name| number(&run, &format!("traffic.{name}.latency_ns.max")) - 3.0 * 1234.0;
    assert_eq!([fixed("out"), fixed("back")], [29_000.0, 5000.0]);
}

#[test]
fn a_host_with_several_links_is_reached_if_any_of_them_is() {
    let links = ["h0", "h1", "h2"]
        .map(|host| format!("{{ ends = ['{host}', 'r0'] }}, {{ ends = ['{host}', 'r1'] }}"));
    let (_folder, file) = scenario(&format!(
        "topology = {{ kind = 'custom', link = [{}] }}\n\
         traffic = [{{ name = 'all', pattern = 'uniform', load = 0.2, flows = {{ size = '20kB' }} }}]",
        links.join(", ")
    ));
    let pairs = |faults| {
        let check = xorfabric(&format!("check {file} --json --set fault=[{faults}]"));
        check.with_code(0).json()["unreachable_pairs"].take()
    };
    let apart = "{link=['h0','r0']},{link=['h1','r1']}";
    assert_eq!([pairs(""), pairs("{router='r0'}"), pairs(apart)], [0, 0, 2]);
    let [run] = runs(&format!("{file} --sim"));
    assert_lossless(&run);
    assert!(["r0", "r1"].iter().all(|router| number(link(&run, "h0", router), "packets") > 0.0));
}
