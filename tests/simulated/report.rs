//! `report.html` and its plots. A browser looks at them among the live tests.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use crate::scenario;
use crate::support::{command, finish, xorfabric};

/// The files in `folder` and in its plots, by their names.
fn files(folder: &Path) -> BTreeMap<String, String> {
    let entries = [folder.into(), folder.join("plots")]
        .into_iter()
        .flat_map(|folder| fs::read_dir(folder).unwrap());
    let paths = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
    paths
        .map(|path| {
            (path.file_name().unwrap().to_str().unwrap().into(), fs::read_to_string(&path).unwrap())
        })
        .collect()
}

pub(crate) fn written(arguments: &str) -> (tempfile::TempDir, BTreeMap<String, String>) {
    let folder = tempfile::tempdir().unwrap();
    xorfabric(&format!("{arguments} --sim --out {}", folder.path().display())).with_code(0);
    let all = files(folder.path());
    for (name, svg) in all.iter().filter(|file| file.0.ends_with(".svg")) {
        roxmltree::Document::parse(svg).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert!(
            all["report.html"].contains(svg)
                && all[&name.replace(".svg", ".csv")].lines().count() > 1,
            "{name}"
        );
        assert!(!svg.contains("NaN") && !svg.contains("inf"), "{name}");
    }
    (folder, all)
}

fn plots(files: &BTreeMap<String, String>) -> String {
    files.keys().filter_map(|name| name.strip_suffix(".svg")).collect::<Vec<_>>().join(" ")
}

#[test]
fn the_demos_report_explains_the_victim_and_has_the_pictures_of_the_readme() {
    let (folder, all) = written("demo");
    let page = &all["report.html"];
    let places = ["Faithful.", "<table>", "Worst hop: pauses at r1 → r2", "id=\"map-2\""]
        .map(|text| page.find(text).unwrap());
    assert!(places.is_sorted() && !page.contains("<script") && !page.contains("src="));
    assert_eq!(
        page.matches("://").count(),
        page.matches("xmlns=\"http://www.w3.org/2000/svg\"").count()
    );
    assert!(
        all["map-2.svg"].contains("paused or out of credit")
            && all["map-4.svg"].contains("decoding path in use")
    );
    for name in ["latency-victim.svg", "tail-victim.svg"] {
        let shown =
            fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(name))
                .unwrap();
        assert!(
            shown == all[name],
            "docs/{name} is not what `demo --sim --out DIR` puts in DIR/plots"
        );
    }

    // It is made from the result alone. Only its own files are replaced.
    fs::remove_file(folder.path().join("report.html")).unwrap();
    fs::write(folder.path().join("plots/map-9.svg"), "kept").unwrap();
    fs::write(folder.path().join("plots/mine.svg"), "kept").unwrap();
    xorfabric(&format!("report {}", folder.path().display())).with_code(0);
    let mut again = files(folder.path());
    assert!(
        again.remove("mine.svg").is_some() && again.remove("map-9.svg").is_some() && again == all
    );
}

#[test]
fn the_demo_writes_into_the_working_folder_but_over_no_other_file() {
    let folder = tempfile::tempdir().unwrap();
    let demo = |seed| {
        let mut demo = command(&format!("demo --sim --set duration=320ms --set seed={seed}"));
        let log = finish(demo.current_dir(folder.path())).with_code(0).stderr;
        (fs::read_to_string(folder.path().join("report.html")).unwrap(), log)
    };
    let [first, second] = [1, 2].map(|seed| demo(seed).0);
    assert!(first.contains("<svg") && !first.contains("href=") && first != second);
    let edited = second.replacen("<h1>", "<h1>Mine: ", 1);
    fs::write(folder.path().join("report.html"), &edited).unwrap();
    let (kept, log) = demo(1);
    assert!(kept == edited && kept != second && log.contains("--out"));
}

#[test]
fn a_sweep_of_flows_has_latency_against_load_and_slowdown_by_size() {
    let traffic = "traffic=[{name='a',pattern='uniform',load=0.1,flows={size='20kB'}}]";
    let (_folder, all) = written(&format!(
        "run pod-shift --set topology.k=4 --set duration=100us --set {traffic} --vary traffic.a.load=0.6,0.2 --vary seed=1,2"
    ));
    let of_sweep = "latency-a map-1 map-2 map-3 map-4 slowdown-p50-a slowdown-p95-a slowdown-p99-a \
        sweep-accepted-mean-a sweep-accepted-p99-a sweep-mean-a sweep-p99-a sweep-throughput-a tail-a";
    assert!(plots(&all).starts_with(of_sweep), "{}", plots(&all));
    let result: serde_json::Value = serde_json::from_str(&all["result.json"]).unwrap();
    let mean = |at: usize| &result["over_seeds"][at]["traffic"]["a"]["latency_ns"]["p99"]["mean"];
    let [high, low] = [0, 1].map(|at| mean(at).as_f64().unwrap());
    assert_eq!(
        all["sweep-p99-a.csv"],
        format!("series,load,latency_ns,traffic.a.load\na,0.2,{low},0.2\na,0.6,{high},0.6\n")
    );
}

#[test]
fn latency_is_not_shown_without_the_packets_that_never_arrived() {
    let run = "run hotspot --set duration=600ms --vary flow_control.kind=none,pfc";
    let traffic = "traffic=[{name='a',from=['h0','h1'],to='h2',rate='10Mbit'}]";
    let sweep = format!("{run} --set {traffic} --vary traffic.a.rate=10Mbit,90Mbit");
    let (folder, all) = written(&sweep);
    let result: serde_json::Value = serde_json::from_str(&all["result.json"]).unwrap();
    for (run, kind, count) in [(1, "none", "lost"), (3, "pfc", "refused")] {
        let of = |name: &str| result["runs"][run]["traffic"]["a"][name].as_f64().unwrap();
        let percent = (1000.0 * of(count) / of("offered")).ceil() / 10.0;
        assert!(percent > 20.0, "{percent}");
        for plot in ["latency-a.csv", "tail-a.csv"] {
            let label = format!("kind={kind}, rate=90Mbit ({percent}% {count})");
            assert!(all[plot].contains(&label) && !all[plot].contains("10Mbit ("), "{plot}");
        }
        assert!(
            all["sweep-p99-a.csv"].contains(&format!("kind={kind} (up to {percent}% {count})"))
        );
    }
    let over_seeds = xorfabric(&format!("{run} --sim --vary seed=1,2")).with_code(0).stdout;
    assert!(over_seeds.contains("packets lost") && over_seeds.contains("packets refused"));

    let copy = folder.path().join("copy.json");
    fs::copy(folder.path().join("result.json"), &copy).unwrap();
    let refusal = xorfabric(&format!("report {}", copy.display())).with_code(2).stderr;
    assert!(refusal.contains("as result.json"), "{refusal}");
}

#[test]
fn names_stay_text_in_the_page_the_plots_and_the_names_of_files() {
    let names = [
        "=cmd|' /C x'!A1",
        "</svg><script>alert(1)</script>&amp;",
        "../../up",
        "a\"b\u{ffff}",
        "A",
        "a",
    ];
    let entry = |name: &&str| {
        format!(
            "[[traffic]]\nname = {}\nfrom = 'h0'\nto = 'h1'\nrate = '9M'\n",
            toml::Value::from(*name)
        )
    };
    let text = format!(
        "duration = '20ms'\n[topology]\nkind = 'mesh'\ndims = [2]\n{}",
        names.iter().map(entry).collect::<String>()
    );
    let (_scenario, file) = scenario(&text);
    let (_folder, all) =
        written(&format!("run {file} --vary broadcast.level=[{{name='<b>',parts=[['r0','r1']]}}]"));
    let page = &all["report.html"];
    assert!(
        !page.contains("<script")
            && !page.contains("<b>")
            && page.contains("&lt;script&gt;alert(1)&lt;/script&gt;&amp;amp;")
    );
    assert_eq!(all.keys().filter(|name| name.starts_with("latency-")).count(), 2 * names.len());
    for (name, text) in all.iter().filter(|file| file.0.ends_with(".csv")) {
        assert!(
            name.trim_end_matches(".csv")
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)),
            "{name}"
        );
        for record in csv::Reader::from_reader(text.as_bytes()).into_records() {
            assert!(
                record.unwrap().iter().all(|cell| !cell.starts_with(['=', '+', '-', '@'])),
                "{name}"
            );
        }
    }
    assert!(all["time-throughput-1.csv"].contains("\n'=cmd|"));
}

#[test]
fn every_kind_of_topology_is_drawn_and_one_of_1024_hosts_is_small() {
    for topology in [
        "kind='torus',dims=[3,2,2,2]",
        "kind='mesh',dims=[2],rate='unlimited'",
        "kind='leaf-spine',leaves=3,spines=2",
        "kind='dragonfly',routers_per_group=2,global_links=1",
        "kind='custom',link=[{ends=['h0','r0']},{ends=['h1','r0']}]",
        "kind='custom',link=[{ends=['h0','h1']},{ends=['h1','h2']},{ends=['h2','h0']}]",
        "kind='fat-tree',k=16",
    ] {
        let traffic = "traffic=[{name='a',pattern='uniform',rate='50M'}]";
        let (_folder, all) = written(&format!(
            "run grid --set duration=1ms --set topology={{{topology}}} --set {traffic}"
        ));
        assert!(
            all.contains_key("map-1.svg") && all["report.html"].len() < 1_000_000,
            "{topology}"
        );
    }
}

#[test]
fn a_damaged_result_is_refused_or_drawn_and_never_a_panic() {
    let (folder, all) = written("run incast --set duration=20ms --set warmup=0s");
    let rebuild = |text: &str| {
        fs::write(folder.path().join("result.json"), text).unwrap();
        xorfabric(&format!("report {}", folder.path().display()))
    };
    let good = &all["result.json"];
    for bad in [
        &good[..good.len() / 2],
        "{\"format\": 1, \"version\": \"\", \"runs\": []}",
        &good.replacen("\"format\": 1", "\"format\": 9", 1),
    ] {
        assert!(rebuild(bad).with_code(2).stderr.contains("result.json"));
    }
    let mut result: serde_json::Value = serde_json::from_str(good).unwrap();
    for (pointer, value) in [
        ("/scenario/topology", serde_json::json!({ "dims": [2, 3, 0], "routers_per_group": 3 })),
        ("/scenario/topology", serde_json::json!({ "dims": [1, 1] })),
        ("/scenario", serde_json::json!(null)),
        ("/timeline/interval_ns", 0.into()),
        ("/links/0/to", "r999".into()),
        ("/links/1/load", 1e300.into()),
        ("/links", serde_json::json!([])),
    ] {
        *result["runs"][0].pointer_mut(pointer).unwrap() = value;
        rebuild(&result.to_string()).with_code(0);
    }
}

#[test]
fn plots_and_page_carry_every_warning_that_the_terminal_gives() {
    let folder = tempfile::tempdir().unwrap();
    let read = |arguments: &str, file: &str| {
        xorfabric(&format!("run {arguments} --sim --force --out {}", folder.path().display()))
            .with_code(0);
        [file, "report.html"].map(|file| std::fs::read_to_string(folder.path().join(file)).unwrap())
    };
    let ring = "torus-load --set topology={kind='torus',dims=[7]} --set routing={algorithm='shortest',allow_deadlock=true} \
        --set traffic.all.pattern=tornado --set duration=200ms --set warmup=0s --set flow_control.xoff=12kB";
    let [sweep, page] =
        read(&format!("{ring} --vary traffic.all.load=0.1,0.9"), "plots/sweep-mean-all.csv");
    let is_deadlocked = |line: &str| {
        line.starts_with("\"all (deadlocked) (up to ") && line.contains("% stuck)\",0.9,")
    };
    assert!(sweep.contains("\nall,0.1,") && sweep.lines().any(is_deadlocked), "{sweep}");
    assert!(page.contains("too few for its tail") && page.contains("stuck after the drain"));

    let flows = "[{name='a',pattern='uniform',load=0.5,flows={size='100kB'}}]";
    let cut = "fault=[{link=['r0','r8'],at='10ms'}]";
    let short = format!(
        "incast --set traffic={flows} --set {cut} --set duration=50ms --set warmup=0s --set drain_timeout=20ms"
    );
    let [slowdown, page] = read(&short, "plots/slowdown-p50-a.csv");
    assert!(slowdown.contains("unfinished)") && page.contains("did not finish"), "{slowdown}");
    assert!(page.contains("| r0 - r8 | down") && page.contains("an outage starts"));
}
