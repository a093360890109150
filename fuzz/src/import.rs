//! Other tools' files. The input's first byte chooses the scenario that reads the rest as its file.

const MESH: &str = "topology = { kind = 'mesh', dims = [3] }\n[[traffic]]\nname = 't'\n";
const LOAD: &str = "pattern = 'uniform'\nload = 0.01\n";

/// Returns each scenario, with files that it accepts.
fn uses() -> [(String, &'static [&'static str]); 8] {
    let topologies = &[
        "5 2 5\n0 3\n1 0 25Gbps 0.001ms 0\n2 0 25000000000.0 1000ns 0\n4 3 25Gbps 1us 0\n4 0 25Gbps 1us 0\n0 3 100Gbps 9us 0.01\n",
        "3 1 1 2 100Gbps 25Gbps\n0\n0 1 1Gbps 1us 0\n0 2 1Gbps 1us 0\n",
        "router 0 node 0 node 1 router 1 3\nrouter 1 node 5 router 0\n",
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

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let seeds = (0..).zip(uses()).flat_map(|(kind, (_, files))| {
        files.iter().map(move |file| [&[kind], file.as_bytes()].concat())
    });
    seeds.collect()
}

pub(crate) fn play(input: &[u8]) {
    let Some((&kind, file)) = input.split_first() else { return };
    let uses = uses();
    crate::scenario::load(uses[usize::from(kind) % uses.len()].0.as_bytes(), file);
}
