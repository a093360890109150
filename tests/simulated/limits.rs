//! Numbers that make no sense or are beyond a limit, for every key that the schema has.

use std::process::Command;

use serde_json::Value as Json;
use toml::{Table, Value};

use crate::scenario;
use crate::support::{BINARY, Ended, finish, xorfabric};

/// Each key is in use here, once [`context`] has had its say.
const BASE: &str = "
duration = '2ms'
drain_timeout = '20ms'
topology = { kind = 'torus', dims = [3], link = [{ ends = ['r0', 'r1'] }] }
coding.drain = 'xor'
repair.segment = 'dynamic'
ecn.marking = true
fault = [{ link = ['r0', 'r2'], at = '1ms' }]
traffic = [
  { name = 'a', from = 'h0', to = 'h1', rate = '90M', burst = { on = '1ms', off = '100us' } },
  { name = 'b', from = 'h2', to = 'h1', flows.size = '30kB' },
]";

const OVER_UET: &str =
    "traffic = [{ name = 'b', from = 'h2', to = 'h1', flows.size = '30kB', transport = 'uet' }]";

/// The keys for which 0 has a meaning.
const MAY_BE_ZERO: &str = "
    report.flows topology.host_delay topology.global_delay
    seed warmup drain_timeout topology.delay topology.loss topology.link.delay
    topology.link.jitter topology.link.loss engine.cpus adapter.clock_offset routing.flowlet_gap
    routing.hello routing.reaction flow_control.classes flow_control.lossless flow_control.xon flow_control.headroom
    ecn.min ecn.max ecn.probability rate_control.dcqcn.fast_recovery rate_control.hpcc.max_stage
    report.followed report.intervals fault.at traffic.class traffic.start traffic.burst.off
    queue.priority rate_control.dcqcn.notice_gap rate_control.dcqcn.byte_counter
    rate_control.cmdpd.target_scaling ecn.by_rate.min ecn.by_rate.max ecn.by_rate.probability
    topology.link.ecn.min topology.link.ecn.max topology.link.ecn.probability
    guest.syscall_cost guest.packet_cost guest.moderation fault.loss traffic.adapter
    traffic.flows.eager traffic.collective.gap";

/// Their highest values ask for a run that is long, and rightly so.
const LENGTHEN_THE_RUN: [&str; 2] = ["duration", "traffic.rate"];

/// The binary with one processor second for each of `seconds`, and so many `mebibytes` of memory to write to.
fn frugal(arguments: &str, seconds: u32, mebibytes: Option<u32>) -> Ended {
    let memory = mebibytes.map(|limit| format!("ulimit -d {};", limit << 10)).unwrap_or_default();
    let script = format!("ulimit -t {seconds}; {memory} exec \"$0\" \"$@\"");
    finish(Command::new("sh").args(["-c", &script, BINARY]).args(arguments.split_whitespace()))
}

/// The dotted keys under `node` that take a number, each with its kind and whether it is a list of them.
fn numeric_keys(
    schema: &Json,
    node: &Json,
    key: &str,
    is_list: bool,
) -> Vec<(String, String, bool)> {
    let named = node["$ref"].as_str().and_then(|path| path.rsplit('/').next());
    let types = node["type"].as_array().cloned().unwrap_or_else(|| vec![node["type"].clone()]);
    let mut kinds = named.into_iter().chain(types.iter().filter_map(Json::as_str));
    if let Some(kind) =
        kinds.find(|kind| ["Time", "Rate", "Bytes", "integer", "number"].contains(kind))
    {
        return vec![(key.into(), kind.into(), is_list)];
    }
    let alike =
        ["allOf", "anyOf", "oneOf"].iter().filter_map(|word| node[word].as_array()).flatten();
    let alike = alike
        .chain(named.map(|name| &schema["definitions"][name]))
        .map(|own| (own, key.to_owned(), is_list));
    let fields = node["properties"].as_object().into_iter().flatten();
    let fields = fields.map(|(name, own)| {
        (own, format!("{key}.{name}").trim_start_matches('.').to_owned(), false)
    });
    let items = node.get("items").map(|own| (own, key.to_owned(), true));
    alike
        .chain(fields)
        .chain(items)
        .flat_map(|(own, key, is_list)| numeric_keys(schema, own, &key, is_list))
        .collect()
}

/// What else must be set for `key` to count.
fn context(key: &str) -> String {
    match key.split('.').collect::<Vec<_>>()[..] {
        ["rate_control", "round_trip"] => "rate_control.algorithm = 'dcqcn'".into(),
        ["rate_control", "rccc", _] => format!("rate_control.algorithm = 'rccc'\n{OVER_UET}"),
        ["transport", "uet", _] => OVER_UET.into(),
        ["flow_control", "header_buffer"] => "flow_control.kind = 'trim'".into(),
        ["fault", "rate" | "loss"] => {
            "fault = [{ link = ['r0', 'r2'], action = 'degrade' }]".into()
        }
        ["topology", "servers" | "rails"] | ["traffic", "adapter"] => {
            format!(
                "topology = {{ kind = 'rail', servers = 3, rails = 2, spines = 1 }}\nfault = []\n{OVER_UET}"
            )
        }
        ["traffic", "collective", _] => {
            "traffic = [{ name = 'a', collective = { op = 'all-reduce', size = '30kB' } }]".into()
        }
        ["rate_control", algorithm, _] => format!("rate_control.algorithm = '{algorithm}'"),
        ["flow_control", "f_pfc", _] => "flow_control.kind = 'f-pfc'".into(),
        ["ecn", "by_rate", _] => "ecn = { marking = true, by_rate = [{ rate = '1G' }] }".into(),
        ["topology", "k"] => "topology = { kind = 'fat-tree' }\nfault = []".into(),
        ["topology", "leaves" | "spines"] => {
            "topology = { kind = 'leaf-spine', leaves = 3, spines = 2 }\nfault = []".into()
        }
        ["topology", "routers_per_group" | "global_links"] => {
            "topology = { kind = 'dragonfly', routers_per_group = 2, global_links = 1 }\nfault = []"
                .into()
        }
        ["traffic", "load"] => "traffic = [{ name = 'a', pattern = 'uniform' }]".into(),
        _ => String::new(),
    }
}

/// The scenario in which `key` has this `value`.
fn with(key: &str, value: &str, is_list: bool) -> String {
    let mut table: Table = BASE.parse().unwrap();
    table.extend(context(key).parse::<Table>().unwrap());
    let (mut root, value) = (Value::Table(table), value.parse::<Value>().unwrap());
    let place = key.split('.').fold(&mut root, |place, part| {
        let place = if place.is_array() { &mut place[usize::from(part == "flows")] } else { place };
        place.as_table_mut().unwrap().entry(part).or_insert(Table::new().into())
    });
    *place = if is_list { vec![value].into() } else { value };
    toml::to_string(&root).unwrap()
}

/// Tries the `values` of its kind for each key, and fails with all that the `judge` has against any of them.
fn try_each_key(
    values: impl Fn(&str) -> &'static [&'static str],
    judge: impl Fn(&str, &str) -> Option<String>,
) {
    let schema = xorfabric("schema").json();
    let keys = numeric_keys(&schema, &schema, "", false);
    assert!(keys.len() > 90, "{keys:?}");
    let mut objections = Vec::new();
    for (key, kind, is_list) in keys {
        for value in values(&kind) {
            let (_folder, file) = scenario(&with(&key, value, is_list));
            objections.extend(
                judge(&key, &file).map(|objection| format!("{key} = {value}: {objection}")),
            );
        }
    }
    assert!(objections.is_empty(), "{}", objections.join("\n"));
}

/// What is wrong with the way in which a command has `ended`, if it should have refused `key`.
fn bad_refusal(key: &str, ended: &Ended) -> Option<String> {
    let message = ended.stderr.lines().find(|line| line.contains("mine.toml:")).unwrap_or_default();
    let is_named =
        message.contains(key.rsplit('.').next().unwrap()) && ended.stderr.contains("help:");
    (ended.code != Some(2) || !is_named).then(|| {
        format!("exit {:?}: {}", ended.code, ended.stderr.lines().take(3).collect::<String>())
    })
}

#[test]
fn negative_and_non_finite_values_are_refused_by_name() {
    let values = |kind: &str| match kind {
        "Time" => &["'-1s'", "nan", "'infs'"][..],
        "Rate" | "Bytes" => &["-1", "nan", "inf", "'-1k'"],
        _ => &["-1", "nan", "inf"],
    };
    try_each_key(values, |key, file| bad_refusal(key, &xorfabric(&format!("check {file}"))));
}

#[test]
fn zero_is_refused_by_name_unless_it_has_a_meaning() {
    try_each_key(
        |kind| if kind == "Time" { &["'0s'"] } else { &["0"] },
        |key, file| {
            let ended = frugal(&format!("run {file} --sim"), 20, None);
            if MAY_BE_ZERO.split_whitespace().any(|own| own == key) {
                (ended.code != Some(0)).then_some(ended.stderr)
            } else {
                bad_refusal(key, &ended)
            }
        },
    );
}

#[test]
fn an_extreme_value_is_refused_cheaply_or_runs() {
    let values = |kind: &str| match kind {
        "Time" => &["'1ns'", "'1000000s'", "'1e30s'"][..],
        "Rate" => &["1", "'10T'", "9223372036854775807"],
        "Bytes" => &["1", "9223372036854775807"],
        "integer" => &["1", "100000", "9223372036854775807"],
        _ => &["1e-300", "1e300"],
    };
    try_each_key(values, |key, file| {
        let mut ended = frugal(&format!("check {file}"), 1, Some(64));
        if ended.code == Some(0) && !LENGTHEN_THE_RUN.contains(&key) {
            ended = frugal(&format!("run {file} --sim"), 10, None);
        }
        let is_refused = ended.code == Some(2)
            && ended.stderr.contains("mine.toml:")
            && ended.stderr.contains("help:");
        (ended.code != Some(0) && !is_refused).then(|| {
            format!("exit {:?}: {}", ended.code, ended.stderr.lines().take(3).collect::<String>())
        })
    });
}

#[test]
fn what_is_beyond_a_limit_is_refused_within_a_second_and_little_memory() {
    let hundred = Vec::from_iter((0..101).map(|number| number.to_string())).join(",");
    for (arguments, limit) in [
        ("check hotspot --set topology.dims=[100000,100000]", "4096 routers"),
        ("check hotspot --set topology.dims=[4294967296,4294967296,4294967296]", "4096 routers"),
        (
            "check hotspot --set topology={kind='torus',dims=[64,64],hosts_per_router=5}",
            "16384 hosts",
        ),
        ("check hotspot --set topology={kind='fat-tree',k=42}", "16384 hosts"),
        ("check hotspot --set topology={kind='leaf-spine',leaves=2000,spines=2000}", "256"),
        (
            "check hotspot --set topology={kind='dragonfly',routers_per_group=99,global_links=99}",
            "4096 routers",
        ),
        (
            "check hotspot --set topology={kind='custom',link=[{ends=['r0','r4000000000']}]}",
            "r4000000000",
        ),
        (
            "check hotspot --set traffic.west.flows.size=1 --set duration=1000000s",
            "limit of 20000000",
        ),
        ("check /dev/zero", "16 MiB"),
        (
            &format!("run hotspot --sim --vary seed={hundred} --vary report.followed={hundred}"),
            "10000 runs",
        ),
        ("bcast grid --sim --sizes 10GB --piece 1", "give at least"),
    ] {
        let stderr = frugal(arguments, 1, Some(64)).with_code(2).stderr;
        assert!(stderr.contains(limit), "{arguments}: {stderr}");
    }
}
