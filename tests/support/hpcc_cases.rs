//! The cases on which we are compared with HPCC's ns-3 simulator, and that simulator's settings and figures.

use std::fmt::Write;

/// One algorithm in the reference. Its figures are FCTs in microseconds.
pub(crate) struct Reference {
    pub(crate) algorithm: &'static str,
    /// The lines of its `config.txt`, with semicolons between them.
    pub(crate) settings: &'static str,
    /// The p50 and p95 of short flows, and then of long ones, among 800 mixed flows. It sends no pause there.
    pub(crate) mixed: [f64; 4],
    /// When the last flow of the 60:1 incast ends, and whether any pause is sent.
    pub(crate) incast: (f64, bool),
}

pub(crate) const SHARED_SETTINGS: &str = "TOPOLOGY_FILE net.txt; FLOW_FILE flows.txt; PACKET_PAYLOAD_SIZE 1000; \
    SIMULATOR_STOP_TIME 2.1; BUFFER_SIZE 32; MIN_RATE 1000Mb/s";
pub(crate) const REFERENCES: [Reference; 4] = [
    Reference {
        algorithm: "dcqcn",
        settings: "CC_MODE 1; HAS_WIN 0; ALPHA_RESUME_INTERVAL 1; RP_TIMER 300; EWMA_GAIN 0.00390625; \
            FAST_RECOVERY_TIMES 1; RATE_AI 20Mb/s; RATE_HAI 200Mb/s; KMIN_MAP 2 100000000000 400 400000000000 1600; \
            KMAX_MAP 2 100000000000 1600 400000000000 6400; PMAX_MAP 2 100000000000 0.2 400000000000 0.2",
        mixed: [8.7, 59.9, 205.4, 933.8],
        incast: (10_505.7, false),
    },
    Reference {
        algorithm: "timely",
        settings: "CC_MODE 7; HAS_WIN 0; RATE_AI 100Mb/s; RATE_HAI 500Mb/s",
        mixed: [8.8, 92.9, 185.6, 1044.8],
        incast: (10_152.7, true),
    },
    Reference {
        algorithm: "hpcc",
        settings: "CC_MODE 3; HAS_WIN 1; VAR_WIN 1; MULTI_RATE 0; MI_THRESH 0; U_TARGET 0.95; RATE_AI 40Mb/s",
        mixed: [8.5, 12.3, 252.0, 767.5],
        incast: (11_053.4, false),
    },
    Reference {
        algorithm: "dctcp",
        settings: "CC_MODE 8; HAS_WIN 1; VAR_WIN 1; EWMA_GAIN 0.0625; DCTCP_RATE_AI 615Mb/s; \
            KMIN_MAP 2 100000000000 300 400000000000 1200; KMAX_MAP 2 100000000000 300 400000000000 1200; \
            PMAX_MAP 2 100000000000 1 400000000000 1",
        mixed: [8.6, 24.5, 210.2, 663.7],
        incast: (9968.6, false),
    },
];

/// Returns 32 hosts of 100 Gbit/s on four leaves, which have links of 400 Gbit/s to two spines.
pub(crate) fn leaf_spine() -> String {
    let hosts = (0..32).map(|host| (host, 32 + host / 8, 100));
    let uplinks = (32..36).flat_map(|leaf| [(leaf, 36, 400), (leaf, 37, 400)]);
    let links = hosts.chain(uplinks).map(|(a, b, gbps)| format!("{a} {b} {gbps}Gbps 0.001ms 0\n"));
    format!("38 6 40\n32 33 34 35 36 37\n{}", String::from_iter(links))
}

/// Returns `count` flows of 400 bytes to 3.3 MB at a load of about 0.4, and a 16:1 incast.
pub(crate) fn mixed_flows(count: usize) -> String {
    let mut state = 1u64;
    let mut below = |bound: u64| {
        state =
            state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) % bound
    };
    let mut flows: Vec<_> = (8..24).map(|source| (500_000, source, 0, 200_000)).collect();
    let mut start = 0;
    for _ in 0..count {
        start += below(5000);
        let source = below(32);
        let destination = (source + 1 + below(31)) % 32;
        let least = 400 << below(13);
        flows.push((start, source, destination, least + below(least)));
    }
    flows.sort_unstable();
    let mut text = format!("{}\n", flows.len());
    for (start, source, destination, bytes) in flows {
        writeln!(text, "{source} {destination} 3 100 {bytes} 2.{start:09}").unwrap();
    }
    text
}
