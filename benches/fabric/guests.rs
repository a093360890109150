//! The speed and the memory of guests, and how they agree with a live run.

use std::process::Command;
use std::time::Instant;

use serde_json::Value;

use crate::support::{BINARY, finish, number, runs};
use crate::{ROUNDS, Target, last_core, report};

fn program(name: &str, hosts: &str, start: &str, line: &str) -> String {
    format!(
        "[[traffic]]\nname = '{name}'\nfrom = '{hosts}'\nstart = '{start}'\ncommand = '''{line} '''\n"
    )
}

fn save(text: &str) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

fn printed(run: &Value, traffic: &str) -> String {
    let ended = &run["traffic"][traffic]["commands"][0];
    assert_eq!(ended["exit_code"], 0, "{ended}");
    ended["stdout"].as_str().unwrap().into()
}

fn available_megabytes() -> f64 {
    let all = std::fs::read_to_string("/proc/meminfo").unwrap();
    all.split("MemAvailable:")
        .nth(1)
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap()
        .parse::<f64>()
        .unwrap()
        * 1024e-6
}

/// Simulates `traffic` on a fat-tree at 100 Gbit/s, with all processes on one core. Returns the seconds, which are so
/// those of CPU too, and the most megabytes that the machine had in use for it.
fn on_one_core(k: usize, traffic: &str) -> [f64; 2] {
    let file = save(&format!(
        "duration = '1ms'\ntopology = {{ kind = 'fat-tree', k = {k}, rate = '100G', delay = '1us' }}\n{traffic}"
    ));
    let mut command = Command::new("taskset");
    command
        .args(["-c", &last_core().to_string(), BINARY, "run", "--sim", "--strict"])
        .arg(file.path());
    let (before, started) = (available_megabytes(), Instant::now());
    std::thread::scope(|scope| {
        let run = scope.spawn(|| (finish(&mut command).with_code(0), started.elapsed()));
        let mut least = before;
        while !run.is_finished() {
            least = least.min(available_megabytes());
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        let (ended, took) = run.join().unwrap();
        assert!(!ended.stdout.contains("FAILED"), "{}", ended.stdout);
        [took.as_secs_f64(), before - least]
    })
}

pub(crate) fn speed() {
    let iperf3 = program("server", "h15", "0s", "iperf3 -s -1")
        + &program("client", "h0", "5ms", "iperf3 -c h15 -n 1000000000");
    let flow = "traffic = [{ name = 't', from = 'h0', to = 'h15', transport = 'tcp', flows.size = '1GB' }]";
    let rounds: Vec<_> =
        (0..ROUNDS).map(|_| [&iperf3, flow].map(|traffic| on_one_core(4, traffic)[0])).collect();
    for (at, name) in ["iperf3", "`transport = \"tcp\"`"].into_iter().enumerate() {
        let speeds = rounds.iter().map(|seconds| 1000.0 / seconds[at]);
        report(&format!("{name} (MB for each second of CPU)"), speeds, 0, Target::AtLeast(100.0));
    }
    let rounds: Vec<_> =
        (0..3).map(|_| on_one_core(8, &program("ping", "h0-h63", "0s", "ping -c 1 h0"))).collect();
    report(
        "One of 64 guests: boot and ping (s)",
        rounds.iter().map(|round| round[0] / 64.0),
        2,
        Target::AtMost(1.0),
    );
    report(
        "One of 64 guests: memory (MB)",
        rounds.iter().map(|round| round[1] / 64.0),
        0,
        Target::AtMost(100.0),
    );
}

pub(crate) fn agreement() {
    // Fixed ports give a flow the same ECMP path in both runs.
    let client = |name, host, port| {
        program(
            name,
            host,
            "100ms",
            &format!("iperf3 -c h15 -p {port} --cport 5000 -t 3 -C cubic --json"),
        )
    };
    let traffic = program("servers", "h15", "0s", "iperf3 -s -1 -p 1 & iperf3 -s -1 -p 2; wait")
        + &client("a", "h0", 1)
        + &client("b", "h14", 2)
        + &program("ping", "h4", "1s", "ping -i 0.005 -c 300 h15");
    let file = save(&format!(
        "duration = '3s'\ntopology = {{ kind = 'fat-tree', k = 4, rate = '100M' }}\n{traffic}"
    ));
    let figures = |flags: String| {
        let [run] = runs(&format!("{} {flags}", file.path().display()));
        let rate = |name| {
            number(
                &serde_json::from_str(&printed(&run, name)).unwrap(),
                "end.sum_received.bits_per_second",
            )
        };
        let time = |rest: &str| rest.split(' ').next().unwrap().parse().unwrap();
        let mut times: Vec<f64> = printed(&run, "ping").split("time=").skip(1).map(time).collect();
        times.sort_by(f64::total_cmp);
        [rate("a") + rate("b"), times[times.len() * 99 / 100]]
    };
    for (name, keys) in
        [("Tail drop", "{kind='none',buffer='128kB'}"), ("PFC", "{kind='pfc',xoff='48kB'}")]
    {
        let both = |seed| {
            ["--sim", ""]
                .map(|mode| figures(format!("{mode} --set flow_control={keys} --set seed={seed}")))
        };
        let rounds: Vec<_> = (1..=3).map(both).collect();
        for (at, figure, most) in [(0, "throughput", 3.0), (1, "ping's p99", 15.0)] {
            let apart =
                rounds.iter().map(|[guests, live]| (guests[at] / live[at] - 1.0).abs() * 100.0);
            report(
                &format!("{name}: {figure}, guests apart from live (%)"),
                apart,
                1,
                Target::AtMost(most),
            );
        }
    }
}
