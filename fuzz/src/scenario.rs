//! Scenarios and router files: read, checked, and if they are accepted, used.

use serde::Deserialize;
use xorfabric_control::RouterFile;
use xorfabric_dataplane::RouterHarness;
use xorfabric_lab::{Bounds, Check, examples, fuzzing};

use crate::router::{ROUTES, SETTINGS};
use crate::samples::simulation;

const EVERY_SECTION: &str = "
seed = 7
topology = { kind = 'dragonfly', routers_per_group = 2, global_links = 1, loss = 0.01, mtu = 2000, link = [{ ends = ['r0', 'r1'], jitter = '1us', mtu = 1400, loss_control = true }] }
scale = { rates = 0.5, times = 2 }
engine = { processes = 'per-router', ring = 512, threads = 1, tolerance = '2ms' }
adapter = { buffer = '90kB', offload = true, clock_offset = '1ms' }
routing = { granularity = 'packet', flowlet_gap = '1ms', hello = '5ms', hello_misses = 3, reaction = '1ms' }
flow_control = { kind = 'f-pfc', buffer = '90kB', alpha = 1.5, reserve = '9kB', lossless = [0], watchdog = '9ms', f_pfc = { target = '6kB', round_trips = 2 } }
ecn = { marking = true, min = '3kB', max = '9kB', probability = 0.5 }
rate_control = { algorithm = 'dcqcn', round_trip = '2ms' }
coding = { drain = 'segment', group = 6, budget = '3ms', protect = true }
repair = { segment = 'dynamic', budget = '3ms', paths = 1, scheme = 'code' }
reliable = { window = '20kB', timeout = '90ms' }
telemetry = { int = true, udp_port = 99, report_every = 2 }
report = { followed = 9, intervals = 9 }
fault = [{ link = ['r0', 'r1'], action = 'blackhole', at = '1ms' }, { router = 'r2' }]
traffic = [
  { name = 'a', pattern = 'shift', load = 0.2, class = 1, burst = { on = '1ms', off = '2ms' }, start = '1ms', stop = '9ms' },
  { name = 'b', from = ['h0'], to = 'h5', rate = '1M', flows = { size = '1MB', buckets = [1000, 9000] } },
]";

const RAILS: &str = "
topology = { kind = 'rail', servers = 3, rails = 2, spines = 1 }
flow_control = { kind = 'trim', header_buffer = '9kB' }
rate_control = { algorithm = 'nscc+rccc', nscc = { target = '1ms', max_bdps = 2 }, rccc = { credit = '9kB', oversubscription = 2 } }
transport.uet = { paths = 4, ack_bytes = 1, rto = '9ms', probes = true, window = '9kB' }
fault = [{ router = 'r1', action = 'degrade', rate = '1M', loss = 0.1, at = '1ms' }]
traffic = [
  { name = 'a', from = ['h2', 'h0'], adapter = [1, 0], transport = 'uet', spray = 'reps', collective = { op = 'broadcast', size = '9kB', rounds = 2, gap = '1ms', slices = 2, tree = 'flat' } },
]";

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let scenarios =
        examples::names().map(|name| examples::text(name).unwrap().replace("[8, 8]", "[4, 4]"));
    let routers = SETTINGS.map(|keys| format!("{keys}{ROUTES}"));
    scenarios
        .chain(routers)
        .chain([EVERY_SECTION.into(), RAILS.into()])
        .map(String::into_bytes)
        .collect()
}

/// Returns whether `table` may be a valid scenario that is merely large, and so would take all the fuzzer's time.
fn is_large(table: &toml::Table) -> bool {
    let is_high =
        |value: &toml::Value| value.as_integer().is_some_and(|count| (7..=16_384).contains(&count));
    let keys = [
        "k",
        "leaves",
        "spines",
        "servers",
        "rails",
        "routers_per_group",
        "global_links",
        "hosts_per_router",
    ];
    table.get("topology").is_some_and(|topology| {
        let dims = topology.get("dims").and_then(toml::Value::as_array);
        keys.iter().filter_map(|key| topology.get(key)).any(is_high)
            || dims.is_some_and(|dims| dims.iter().any(is_high) || (4..=12).contains(&dims.len()))
    })
}

pub(crate) fn play(input: &[u8]) {
    let table = str::from_utf8(input)
        .ok()
        .and_then(|text| text.parse::<toml::Table>().ok())
        .unwrap_or_default();
    if let Ok(file) = RouterFile::deserialize(toml::Value::Table(table.clone())) {
        let links = Vec::from_iter(file.interfaces().map(|_| ([2; 6], 1500)));
        file.table(&links).iter().for_each(|table| drop(RouterHarness::new(table)));
    }
    if !is_large(&table) {
        load(input, b"");
    }
}

/// Asserts that an `error` blames the input, and has a remedy.
pub(crate) fn check_refusal(error: &xorfabric_lab::Error) {
    assert!(error.exit_code() == 2 && error.advice().is_some(), "{}", error.render());
}

/// Does all that can be done with a `scenario` in little time. The scenario may refer to `file` by the name `f`.
pub(crate) fn load(scenario: &[u8], file: &[u8]) {
    let case = match fuzzing::load(scenario, file) {
        Ok(case) => case,
        Err(error) => return check_refusal(&error),
    };
    let tables = fuzzing::tables(&case);
    tables.verify().unwrap();
    std::hint::black_box((
        Check::new(&case).map(|check| check.to_string()).ok(),
        Bounds::new(&case).to_string(),
    ));
    if tables.adapters.len() > 4 {
        crate::control::drive(simulation(tables));
    }
}
