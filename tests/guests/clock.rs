//! A guest's time, and that runs repeat.

use crate::support::number;
use crate::{lab, numbers_after, output, program};

#[test]
fn ping_takes_what_its_links_add_up_to_with_or_without_a_guest_at_the_other_end() {
    let Some(lab) = lab(&["ping"]) else { return };
    let pings = "for to in '-4 h15' '-6 h15' '-4 h14' '-6 h14'; do ping -c 3 -i 0.002 $to; done";
    let traffic = program("ping", "h0", "0s", pings) + &program("idle", "h15", "0s", "true");
    for run in lab.save(&traffic).runs::<2>("--vary seed=1,2") {
        let times = numbers_after(output(&run, "ping"), "time=");
        // Twelve links of 1 µs, each of which sends for 10 ns.
        assert!(
            times.len() == 12 && times.iter().all(|ms| (0.012..=0.015).contains(ms)),
            "{times:?}"
        );
        assert_eq!(run["guests"]["hosts"], serde_json::json!(["h0", "h15"]));
        assert_eq!(run["guests"]["computing_takes_time"], false);
    }
}

#[test]
fn every_way_of_polling_lets_time_pass_and_the_tsc_counts_virtual_nanoseconds() {
    let Some(lab) = lab(&["cc"]) else { return };
    lab.compile("cc", "guests/spin.c", "spin");
    let runs = lab
        .save(&program("spin", "h0", "0s", "./spin"))
        .runs::<2>("--vary guest.syscall_cost=0s,2500ns");
    for (run, cost) in runs.iter().zip([0.0, 2500.0]) {
        let printed = output(run, "spin");
        let waits = numbers_after(printed, "waited");
        assert!(
            waits.len() == 7 && waits.iter().all(|us| (20_000.0..20_250.0).contains(us)),
            "{printed}"
        );
        assert!((1e6..1.02e6).contains(&numbers_after(printed, "ticks")[0]), "{printed}");
        assert!((cost..cost + 5.0).contains(&numbers_after(printed, "calls")[0]), "{printed}");
    }
}

#[test]
fn programs_start_and_stop_on_time_and_all_guests_share_one_date() {
    let Some(lab) = lab(&[]) else { return };
    let ticker = "setsid sh -c 'while sleep 0.01; do echo tick; done' &";
    let traffic = program("date", "h0-h2", "250ms", "date +%s.%N")
        + &program("sleeper", "h3", "0s", "trap 'echo asked; exit 3' TERM; sleep 99 & wait")
        + &program(
            "slow",
            "h3",
            "0s",
            "sh -c 'trap \"sleep 0.5; echo saved\" TERM; sleep 99 & wait'; true",
        )
        + &program("stubborn", "h3", "0s", "trap '' TERM; sleep 99")
        + &program("daemon", "h4", "0s", ticker)
        + "stop = '55ms'\n";
    let [run] = lab.save(&format!("drain_timeout = '500ms'\n{traffic}")).runs("");
    for ended in run["traffic"]["date"]["commands"].as_array().unwrap() {
        let nanos: u64 = ended["stdout"]
            .as_str()
            .unwrap()
            .trim()
            .strip_prefix("1893456000.")
            .unwrap()
            .parse()
            .unwrap();
        assert!((250_000_000..250_500_000).contains(&nanos), "{ended}");
    }
    let [sleeper, stubborn] =
        ["sleeper", "stubborn"].map(|name| &run["traffic"][name]["commands"][0]);
    assert!(
        sleeper["stopped"] == true && sleeper["exit_code"] == 3 && sleeper["stdout"] == "asked\n",
        "{sleeper}"
    );
    assert!(stubborn["stopped"] == true && stubborn["signal"] == 9, "{stubborn}");
    assert_eq!(run["traffic"]["slow"]["commands"][0]["stdout"], "saved\n");
    assert_eq!(output(&run, "daemon"), "tick\n".repeat(5));
}

#[test]
fn a_run_repeats_byte_for_byte_beside_others_and_follows_its_seed() {
    let Some(lab) = lab(&["iperf3"]) else { return };
    let client =
        "od -N 16 -x /dev/urandom; head -n 1 /proc/self/maps; iperf3 -c h15 -n 5M -P 2 --json";
    let traffic =
        program("server", "h15", "0s", "iperf3 -s -1") + &program("client", "h0", "5ms", client);
    lab.save(&traffic);
    let run = |seed| {
        lab.xorfabric(&format!(
            "run s.toml --sim --json --set topology.loss=0.001 --set seed={seed}"
        ))
        .with_code(0)
    };
    let alone = run(1);
    // More runs than cores, so that each is preempted at times of the machine's choosing.
    let [a, b, c, other] = std::thread::scope(|scope| {
        [1, 1, 1, 2].map(|seed| scope.spawn(move || run(seed))).map(|own| own.join().unwrap())
    });
    assert!([a, b, c].iter().all(|again| again.stdout == alone.stdout));
    let [first, second] = [alone, other].map(|ended| ended.json()["runs"][0].clone());
    assert_ne!(output(&first, "client").lines().next(), output(&second, "client").lines().next());
    assert!(number(&first, "fabric.packet_hops") > 15_000.0);
}
