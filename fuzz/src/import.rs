//! Other tools' files. The input's first byte chooses the scenario that reads the rest as its file.

const MESH: &str = "topology = { kind = 'mesh', dims = [3] }\n[[traffic]]\nname = 't'\n";
const LOAD: &str = "pattern = 'uniform'\nload = 0.01\n";

/// Returns each scenario, with files that it accepts.
fn uses() -> [(String, &'static [&'static str]); 8] {
    let topologies = &[
        "5 2 5\n0 3\n1 0 25Gbps 0.001ms 0\n2 0 25000000000.0 1000ns 0\n4 3 25Gbps 1us 0\n4 0 25Gbps 1us 0\n0 3 100Gbps 9us 0.01\n",
        "3 1 1 2 100Gbps 25Gbps\n0\n0 1 1Gbps 1us 0\n0 2 1Gbps 1us 0\n",
        "router 0 node 0 node 1 router 1 3\nrouter 1 node 5 router 0\n",
        "4 2 1 1 4 A100\n2 3\n0 2 2400Gbps 25ns 0\n1 2 2400Gbps 25ns 0\n0 3 400Gbps 1us 0\n1 3 400Gbps 1us 0\n",
        "3 0 2\n\n0 1 100Gbps 1us 0\n1 2 25Gbps 2us 0.01\n",
        "Nodes 8\nTiers 3\nPodsize 4\nTier 0\nDownlink_speed_Gbps 100\nRadix_Down 2\nRadix_Up 2\nOversubscribed 1\nDownlink_Latency_ns 9\n\
         Tier 1\nDownlink_speed_Gbps 100\nRadix_Down 2\nRadix_Up 2\nDownlink_Latency_ns 9\nSwitch_Latency_ns 5\n\
         Tier 2\nDownlink_speed_Gbps 100\nRadix_Down 4\nBundle 2\nDownlink_Latency_ns 9\n",
        "topology = fattree; k = 2; n = 3;\n",
        "topology = flatfly;\nk = 2; // routers\nc = 2;\n",
    ];
    let sizes = &[
        "size,cdf\n0 0\n9000 50\n1e6 100\n",
        "1 1 0\n6 1 0.15\n20 1 1\n",
        "700.5\n100 0.5\n1301 1.0\n",
    ];
    let lists = &[
        "2\n1 2 3 100 9000 0.5\n0 1 0 101 70 0.25\n",
        "1\n# src dst class bytes start\n1;2;3;9000;0.5\n",
        "1\n0 1 3 500 1.0 1.5\n",
        "Nodes 3\nConnections 2\n0->2 id 1 start 0 size 9000\n2->1 size 70 start 0\n",
    ];
    let schedules = &[
        "Connections 3\nTriggers 2\n0->1 id 1 msg start 0 size 90 send_done_trigger 1\n1->2 trigger 1 size 9 recv_done_trigger 2\n\
         2->0 trigger 2 size 0 prio 1\ntrigger id 1 barrier count 1\ntrigger id 2 multishot\n",
        "Failures 1\n0->1 start 0 size 9\nfailure switch_type TOR switch_id 0 link_id 1\n",
        "num_ranks 2\nrank 0 {\na: calc 9 cpu 1 // first\nb: send 99999b to 1 tag 4 nic 0\nb irequires a\n}\nrank 1 {\nc: recv 8b from 0 tag 4\n}\n",
        "/* any */ num_ranks 3\nrank 2 {\na: recv 1b from -1 tag -1\nb: send 0b to 2\n}\n",
    ];
    [
        (
            "topology = { kind = 'leaf-spine', leaves = 3, spines = 2 }\ntraffic = [{ name = 't', flows.file = 'f' }]".into(),
            schedules,
        ),
        ("topology = { kind = 'file', path = 'f' }".into(), topologies),
        (
            "topology = { kind = 'file', path = 'f' }\nscale = { rates = 1e-3, times = 1e9 }"
                .into(),
            topologies,
        ),
        (format!("{MESH}{LOAD}flows.cdf = 'f'"), sizes),
        (
            format!(
                "{MESH}{LOAD}flows = {{ cdf = 'f', packet_bytes = 1000, interpolation = 'steps' }}"
            ),
            sizes,
        ),
        (format!("{MESH}flows.file = 'f'"), lists),
        (format!("{MESH}flows = {{ file = 'f', columns = 'dcqcn' }}"), lists),
        (format!("{MESH}flows = {{ file = 'f', time_unit = 'ps', unit = 'packets' }}"), lists),
    ]
}

/// Files for `import`, which an input has after the byte `CONVERTED`.
const EXPERIMENTS: [&str; 4] = [
    "topology = torus; k = 4; n = 2;\nrouting_function = dim_order; num_vcs = 2; vc_buf_size = 8;\n\
     traffic = transpose; packet_size = 4; injection_rate = 0.05; sample_period = 100; routing_delay = 0;\n",
    "topology = dragonflynew; k = 1; n = 1; routing_function = ugal; traffic = hotspot({0,3},{1,2}); seed = time;\n",
    "name: lab\ntopology:\n  defaults: { kind: linux }\n  nodes:\n    a:\n    b: &b { image: frr }\n    c: { <<: *b }\n    d:\n  links:\n\
     \x20   - endpoints: [\"a:e1\", \"b:e1\"]\n    - endpoints: [b:e2, c:e1]\n    - endpoints: [c:e2, d:e1]\n    - endpoints: [a:e2, host:e]\n",
    "topology:\n  nodes: { s: { kind: srl }, t: { kind: srl } }\n  links:\n    - { type: veth, mtu: 9000, endpoints: [{ node: s }, { node: t }] }\n",
];
const CONVERTED: u8 = u8::MAX;

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let seeds = (0..).zip(uses()).flat_map(|(kind, (_, files))| {
        files.iter().map(move |file| [&[kind], file.as_bytes()].concat())
    });
    seeds.chain(EXPERIMENTS.map(|file| [&[CONVERTED], file.as_bytes()].concat())).collect()
}

/// Returns whether `file` may describe a generated topology that takes long to plan. The scenario's own limits have
/// their own tests.
fn is_large(file: &[u8]) -> bool {
    let text = String::from_utf8_lossy(file).to_lowercase().replace([' ', '\t', '"'], "");
    let most = |key: &str, usual: f64| {
        let values = text.split([';', '\n', '\r']).filter_map(|part| part.strip_prefix(key));
        let leading = |value: &str| {
            value.trim_start_matches('+').split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
        };
        values.filter_map(leading).reduce(f64::max).unwrap_or(usual)
    };
    let (k, n) = (most("k=", 8.0), most("n=", 2.0));
    let hosts =
        if text.contains("dragonfly") { 4.0 * k.powi(4) } else { k.powf(n) * most("c=", 1.0) };
    hosts
        .max(most("nodes", 0.0))
        .max(most("podsize", 0.0))
        .max(most("radix_up", 0.0))
        .max(most("radix_down", 0.0))
        > 100.0
}

pub(crate) fn play(input: &[u8]) {
    match input.split_first() {
        Some((_, file)) if is_large(file) => {}
        Some((&CONVERTED, file)) => match xorfabric_lab::fuzzing::convert(file) {
            // A scenario that names the file itself finds it under another name here.
            Some(Ok(scenario)) => {
                crate::scenario::load(scenario.replace("/dev/null", "f").as_bytes(), file)
            }
            Some(Err(error)) => crate::scenario::check_refusal(&error),
            None => {}
        },
        Some((&kind, file)) => {
            let uses = uses();
            crate::scenario::load(uses[usize::from(kind) % uses.len()].0.as_bytes(), file);
        }
        None => {}
    }
}
