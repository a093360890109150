//! Tests of each file form, clean and as people really save it, and of what is refused.

use proptest::prelude::*;
use xorfabric_proto::{HostId, settings};

use super::*;
use crate::Error;

const HOSTS: Hosts = Hosts { count: 3, numbers: Some(&[1, 2, 4]) };
const TOPOLOGY: &str = "5 2 5\n0 3\n1 0 25Gbps 0.001ms 0\n2 0 25000000000.0 1000ns 0\n4 3 25Gbps 1us 0\n4 0 25Gbps 1us 0\n0 3 100Gbps 9000ns 0.01\n";
const ANYNET: &str = "router 0 node 0 node 1 router 1 3\nrouter 1 node 5 router 0\n";
const TIERS: &str = "Nodes 6\nTiers 2\nPodsize 6\nTier 0\nDownlink_speed_Gbps 25\nRadix_Down 3\nRadix_Up 2\nDownlink_Latency_ns 9000\n\
Tier 1\nDownlink_speed_Gbps 50\nRadix_Down 4\nBundle 2\nDownlink_Latency_ns 700\nSwitch_Latency_ns 100\n";
const SIMAI: &str = "4 2 1 1 4 A100\n2 3\n0 2 2400Gbps 25ns 0\n1 2 2400Gbps 25ns 0\n0 3 100Gbps 9000ns 0\n1 3 100Gbps 9000ns 0\n";
const HPCC: &str = "2\n1 2 3 100 9000 0.5\n4 1 0 101 70 0.25\n";
const MATRIX: &str = "Nodes 3\nConnections 2\n0->2 id 1 start 0 size 9000\n2->1 size 70 start 0\n";
const CDF: &str = "0 0\n9000 50\n9000 60\n1000000 100\n";

fn text(content: &str) -> Text {
    Text::new("f".into(), content.as_bytes())
}

fn cdf(text: &Text, mut reading: Reading) -> Result<(Cdf, Vec<String>), Error> {
    let mut warnings = Vec::new();
    Cdf::read(text, &mut reading, &mut warnings).map(|cdf| (cdf, warnings))
}

fn flows(text: &Text, mut reading: Reading) -> Result<(Vec<Listed>, Vec<String>), Error> {
    let mut warnings = Vec::new();
    if Matrix::is_form_of(text) {
        let matrix = Matrix::read(
            &text.clone().into(),
            HOSTS.count,
            Scale::default(),
            &mut reading,
            &mut warnings,
        )?;
        return Ok((matrix.flows, warnings));
    }
    flow_list(text, HOSTS, Scale::default(), &mut reading, &mut warnings)
        .map(|flows| (flows, warnings))
}

fn links(text: &Text) -> Result<Vec<String>, Error> {
    let described = topology(text, Time::micros(10), Scale::default(), &mut Vec::new())?;
    let Described::Links(imported) = described else { panic!("it lists no links") };
    let show = |link: &settings::Link| {
        let rate = link.rate.map_or("-".into(), |rate| rate.to_string());
        format!(
            "{} {rate} {} {}",
            link.ends.join(" "),
            link.delay.unwrap(),
            link.loss.unwrap_or(0.0)
        )
    };
    Ok(imported.links.iter().map(show).collect())
}

/// Returns the `clean` file as various editors and spreadsheets might have saved it.
fn resaved(clean: &str) -> Vec<Text> {
    let wide: Vec<_> =
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace('\n', "\r").replace(' ', "\t"),
        clean.replace(' ', ",").replace('\n', ",,\n"),
        clean.replace(' ', "   ").replace('\n', "  # note\n\n  ").replace("->", " -> "),
        format!("# 2 made by 3\n% old\n// older\nfirst,second\n{}", clean.trim_end()),
        clean.replace("9000", "9e3").to_uppercase(),
        clean.to_lowercase().replace("5gbps", "5 gbps").replace(' ', "\u{a0}"),
    ];
    texts.iter().map(|content| text(content)).chain([Text::new("f".into(), &wide)]).collect()
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let usual = Reading::default();
    for clean in [TOPOLOGY, ANYNET, TIERS, SIMAI] {
        resaved(clean)
            .iter()
            .for_each(|other| assert_eq!(links(other).unwrap(), links(&text(clean)).unwrap()));
    }
    for clean in [HPCC, MATRIX] {
        resaved(clean).iter().for_each(|other| {
            assert_eq!(flows(other, usual).unwrap(), flows(&text(clean), usual).unwrap())
        });
    }
    resaved(CDF)
        .iter()
        .for_each(|other| assert_eq!(cdf(other, usual).unwrap(), cdf(&text(CDF), usual).unwrap()));
}

#[test]
fn hosts_and_routers_are_numbered_in_the_order_of_the_file() {
    let all = [
        "h0 r0 25Gbit 1us 0",
        "h1 r0 25Gbit 1us 0",
        "h2 r1 25Gbit 1us 0",
        "h2 r0 25Gbit 1us 0",
        "r0 r1 100Gbit 9us 0.01",
    ];
    assert_eq!(links(&text(TOPOLOGY)).unwrap(), all);
    assert_eq!(links(&text(&format!("Topology: leaf spine\n{TOPOLOGY}"))).unwrap(), all);
    assert_eq!(
        links(&text(&TOPOLOGY.replace("5 2 5\n0 3", "5 2 1 5 25e9 1e11\n0\n3"))).unwrap(),
        all
    );
    assert_eq!(
        links(&text(ANYNET)).unwrap(),
        ["r0 r1 - 30us 0", "r1 r0 - 10us 0", "r0 h0 - 10us 0", "r0 h1 - 10us 0", "r1 h2 - 10us 0"]
    );
}

#[test]
fn htsims_bundles_are_one_link_and_a_switchs_latency_delays_the_links_into_it() {
    let all = links(&text(TIERS)).unwrap();
    assert_eq!(all[2..4], ["h2 r0 25Gbit 9us 0", "h3 r1 25Gbit 9us 0"]);
    let upper = ["r0 r2 100Gbit 800ns 0", "r2 r0 100Gbit 700ns 0"];
    assert_eq!((&all[6..8], all.len()), (&upper.map(String::from)[..], 10));
}

#[test]
fn a_gpus_first_link_is_the_one_that_leaves_its_server() {
    let all = links(&text(SIMAI)).unwrap();
    assert_eq!([&all[0], &all[2]], ["h0 r1 100Gbit 9us 0", "h0 r0 2.4Tbit 25ns 0"]);
}

#[test]
fn each_form_of_a_distribution_has_its_mean() {
    let steps = Reading { interpolation: Some(Interpolation::Steps), ..Reading::default() };
    for (content, reading, mean, median, warning) in [
        (CDF, Reading::default(), 2250.0 + 900.0 + 201_800.0, 9000, ""),
        ("0 0\n9000 0.5\n9000 0.6\n1000000 1", steps, 405_400.0, 9000, ""),
        ("50010\n20 0.5\n100000 1", Reading::default(), 50_010.0, 100_000, ""),
        ("2 1 0\n2 1 0.25\n8 1 1", Reading::default(), 4.25 * 1460.0, 4 * 1460, "flows.unit"),
        ("2 0\n8 1", Reading { unit: Some(Unit::Bytes), ..Reading::default() }, 5.0, 5, ""),
        (
            "5\n2 0.5\n8 1",
            Reading { unit: Some(Unit::Packets), ..Reading::default() },
            7300.0,
            11_680,
            "",
        ),
        ("500 0\n9000 1", Reading::default(), 4750.0, 4750, ""),
        ("500.000 0.000\n9000.000 1.000", Reading::default(), 4750.0, 4750, ""),
        ("2 0\n8 1", Reading { packet_bytes: Some(100), ..Reading::default() }, 500.0, 500, ""),
    ] {
        let (cdf, warnings) = cdf(&text(content), reading).unwrap();
        assert_eq!(
            ((cdf.mean() - mean).abs() < 1e-6, cdf.size_at(0.5)),
            (true, median),
            "{content}"
        );
        assert!(
            warnings.concat().contains(warning) && warnings.is_empty() == warning.is_empty(),
            "{warnings:?}"
        );
    }
}

#[test]
fn each_form_of_a_list_has_its_flow() {
    let usual = Reading::default();
    let micros = Reading { time_unit: Some(TimeUnit::Us), ..usual };
    let dcqcn = Reading { columns: Some(Columns::Dcqcn), ..usual };
    for (content, reading, stop, warning) in [
        (
            "1\n1 4 3 100 9000 2\n1 2 3 100 5 2\nprose",
            usual,
            Time::NEVER,
            "f:3: all from here on is ignored",
        ),
        ("src,dst,class,bytes,start\n1,4,3,9000,2.0", usual, Time::NEVER, ""),
        ("From;To;PG;Size (bytes);Start (us)\n1;4;3;9000;2e6", micros, Time::NEVER, ""),
        ("# flows from host to host\n1 4 3 9000 2", usual, Time::NEVER, ""),
        ("\"1,4,3,9000,2\"", usual, Time::NEVER, ""),
        ("\"1\",\"4\", 3,9000,2", usual, Time::NEVER, ""),
        ("1\n1 4 3 9 2.0 9.5", usual, Time::millis(9500), "packets of 1000 bytes"),
        ("1\n1 4 3 9 2 9", dcqcn, Time::millis(9000), "flows.unit"),
        (
            "Nodes 3\nConnections 1\nTriggers 0\n0->2 start 2000000 size 9000",
            micros,
            Time::NEVER,
            "",
        ),
    ] {
        let (flows, warnings) = flows(&text(content), reading).unwrap();
        let found: Vec<_> =
            flows.iter().map(|flow| (flow.ends, flow.bytes, flow.start, flow.stop)).collect();
        assert_eq!(found, [([0, 2].map(HostId::new), 9000, Time::millis(2000), stop)], "{content}");
        assert!(
            warnings.concat().contains(warning) && warnings.is_empty() == warning.is_empty(),
            "{warnings:?}"
        );
    }
}

#[test]
fn what_cannot_be_read_for_certain_is_refused_with_its_line() {
    let [as_cdf, as_flows, as_topology]: [fn(&Text) -> Option<Error>; 3] = [
        |text| cdf(text, Reading::default()).err(),
        |text| flows(text, Reading::default()).err(),
        |text| links(text).err(),
    ];
    for (read, content, line, word) in [
        (as_cdf, "0 0\n5 0.6\n9 0.5\n10 1", 3, "probability falls"),
        (as_cdf, "0 0\n5 0.6\n4 1", 3, "size falls"),
        (as_cdf, "0 0\n5 0.6", 2, "ends at 0.6"),
        (as_cdf, "0;0\n5;0,6\n9;1", 2, "point for decimals"),
        (as_cdf, "1O 0.5\n20 1", 1, "`1O`"),
        (as_cdf, "5150\n300 0.5\n10000 1", 3, "flows.unit"),
        (as_cdf, "4 0.2\n90 0.6\n15000 1", 3, "flows.unit"),
        (as_cdf, "1 0.5\n9 0.8\n600000 1", 3, "flows.unit"),
        (as_cdf, "1460 1 0.5\n9000000 1 1", 2, "flows.unit"),
        (as_cdf, "50000\n0 0\n100000 1", 2, "flows.interpolation"),
        (as_cdf, "0 0\n10.000 0.5\n200.000 1", 2, "`10` or `10000`"),
        (as_cdf, "0 0\n1.500 0.5\n200000 1", 2, "`1.5000` or `1500`"),
        (as_flows, "1\n1 4 3 100 200.000 0.001", 2, "`200` or `200000`"),
        (as_flows, "1\n1 4 3 100 1.000 2", 2, "flows.columns"),
        (as_flows, "1 4 3 200.000 2", 1, "`200` or `200000`"),
        (as_flows, "1\n1 4 3 200.000 2.0 9.5", 2, "`200` or `200000`"),
        (as_flows, "1.000\n1 4 3 9000 2", 1, "`1` or `1000`"),
        (as_flows, "Connections 1\n0->1 start 0 size 200.000", 2, "`200` or `200000`"),
        (as_cdf, "0,\n20,0.5\n100000,1", 2, "declares a mean of 0"),
        (as_cdf, "# size_kB cdf\n100 0.5\n100000 1", 1, "`kb`"),
        (as_flows, "1\n# src dst class size start_us\n1 4 3 9000 2", 2, "time_unit"),
        (as_flows, "# src dst class start size\n1 4 3 2 9000", 1, "do not fit"),
        (as_cdf, "# nothing", 1, "no sizes"),
        (as_flows, "1\n1 4 3 9 2 9", 2, "flows.columns"),
        (as_flows, "1;4;3;50000;2,000000", 1, "point for decimals"),
        (as_flows, "1\t4\t3\t50,000\t2", 1, "`50,000`"),
        (as_flows, "1,4,3,50000,\"2,5\"", 1, "`2,5`"),
        (as_flows, ",src,dst,pg,size,start\n1,2,4,3,20000,0.001", 1, "no index"),
        (as_flows, "1\nsrc dst pg start size\n1 4 3 2 9000", 2, "do not fit"),
        (as_flows, "src,dst,pg,sizeKB,start\n1,4,3,9,2", 1, "flows.packet_bytes"),
        (as_flows, "src,dst,pg,size,start_ms\n1\n1,4,3,9,2", 1, "time_unit = \"ms\""),
        (as_cdf, "packets,cdf\n1,0\n666667,1", 1, "flows.unit"),
        (as_cdf, "size (kB)\tcdf\n1\t0\n666667\t1", 1, "`kb`"),
        (as_flows, "1\n1 3 3 100 9000 0", 2, "no host 3"),
        (as_flows, "3\n1 4 3 100 9000 0", 1, "only 1 follow"),
        (as_flows, "2\n1 4 3 100 9000 0\n1 4 9 100 9000 0", 3, "no class 9"),
        (as_flows, "Connections 1\n0->1 start 5 size 9", 2, "flows.time_unit"),
        (as_flows, "Connections 1\n0->1 trigger 5 size 9", 2, "no trigger 5"),
        (as_flows, "Connections 1\n0->3 start 0 size 9", 2, "no host 3"),
        (as_topology, "3 1 1\n0\n0 3 1Gbps 1us 0", 3, "no node 3"),
        (as_topology, "3 1 1\n0\n1 1 1Gbps 1us 0", 3, "to itself"),
        (as_topology, &TIERS.replace("Nodes 6", "Nodes 12"), 1, "make it 6"),
        (as_topology, &TIERS.replace("Radix_Up", "Radix_Out"), 7, "no key of this section"),
        (as_topology, &TIERS.replace("Tiers 2", "Tiers 3"), 2, "describes [0, 1]"),
        (as_topology, "k = 4;\ntopology = qtree;", 2, "`qtree`"),
        (as_topology, "topology = mesh;\nk = 4,5;", 2, "`4,5`"),
        (as_topology, "topology: [ Ring ]\nnpus_count: [ 8 ]", 1, "ASTRA-sim"),
        (as_topology, "name: a\ntopology:\n  nodes:\n", 1, "xorfabric import"),
        (as_topology, "<?xml version=\"1.0\"?>\n<graphml>", 1, "GraphML"),
        (as_topology, MATRIX, 1, "flows.file"),
        (as_topology, "3 1 2\n0\n0 1 1Gbps 1us 0\n1 0 1Gbps 1us 0", 4, "a link already"),
        (as_topology, "3 1 1\n0\n0 1 1GBps 1us 0", 3, "counts bytes"),
        (as_topology, "3 1 1\n0\n0 1 1Gbps 1 0", 3, "no unit"),
        (as_topology, "router 0 node 0\nrouter 1 host 1", 2, "`host`"),
    ] {
        let error = read(&text(content)).expect(content);
        assert!(
            error.to_string().starts_with(&format!("f:{line}: ")) && error.render().contains(word),
            "{}",
            error.render()
        );
        assert_eq!(error.exit_code(), 2);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(2000) })]

    #[test]
    fn a_damaged_file_is_read_or_refused_with_a_line(
        clean in prop::sample::select(&[TOPOLOGY, ANYNET, HPCC, MATRIX, CDF][..]),
        edits in prop::collection::vec((any::<prop::sample::Index>(), prop::sample::select(&["", " ", "\n", "9", "e99", "-", "é", "->", "#", ",", "\""][..])), 1..4),
    ) {
        let mut parts: Vec<_> = clean.split_inclusive(|_| true).collect();
        edits.iter().for_each(|(at, edit)| *at.get_mut(&mut parts) = edit);
        let text = text(&parts.concat());
        let size = cdf(&text, Reading::default()).map(|(cdf, _)| assert!(cdf.size_at(0.3) <= cdf.size_at(0.9)));
        for error in [size.err(), flows(&text, Reading::default()).err(), links(&text).err()].into_iter().flatten() {
            prop_assert!(error.render().contains("f:"));
        }
    }
}
