//! A scenario in which every mechanism is drawn at random, and whose traffic is more than it can carry.

use std::fmt::Write;

use xorfabric_control::Plan;
use xorfabric_proto::random::Rng;
use xorfabric_proto::settings::Settings;

/// In frame times.
const DURATION: u64 = 120;
const DRAIN_TIMEOUT: u64 = 400_000;

pub(super) struct Drawn {
    pub(super) text: String,
    /// Whether nothing in it may lose a packet.
    pub(super) is_lossless: bool,
    /// The time by which it must be empty.
    pub(super) end_ns: u64,
}

struct Dice {
    rng: Rng,
    /// About what a frame of the MTU takes on a link, in nanoseconds.
    frame_time: u64,
    mtu: u64,
}

impl Dice {
    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.below(choices.len() as u64) as usize]
    }

    fn between(&mut self, low: u64, high: u64) -> u64 {
        low + self.rng.below(high - low + 1)
    }

    fn chance(&mut self, share: f64) -> bool {
        self.rng.fraction() < share
    }

    /// A line of TOML in this `share` of the cases.
    fn maybe(&mut self, share: f64, line: impl FnOnce(&mut Self) -> String) -> String {
        if self.chance(share) { line(self) + "\n" } else { String::new() }
    }

    /// One of these numbers of frame times.
    fn time(&mut self, frames: &[f64]) -> String {
        format!("'{}ns'", (self.one_of(frames) * self.frame_time as f64) as u64)
    }

    fn frames(&mut self, counts: &[u64]) -> u64 {
        self.one_of(counts) * (self.mtu + 200)
    }
}

/// The keys of a shape, and the routing algorithms that are meant for it.
fn shape(dice: &mut Dice) -> (String, Vec<&'static str>) {
    let mut algorithms = vec!["auto", "auto", "adaptive", "ecmp", "up-down"];
    let hosts = dice.one_of(&[1, 1, 2]);
    let keys = match dice.one_of(&[
        "torus",
        "torus",
        "mesh",
        "fat-tree",
        "leaf-spine",
        "dragonfly",
        "rail",
        "custom",
    ]) {
        kind @ ("torus" | "mesh") => {
            let (count, longest) = dice.one_of(&[(1, 7), (2, 5), (2, 5), (2, 4), (3, 3)]);
            let dims = Vec::from_iter((0..count).map(|_| dice.between(2, longest)));
            algorithms.push("dor");
            algorithms.extend(["odd-even", "pfnf"].iter().filter(|_| count <= 2));
            algorithms.extend(Some("west-first").filter(|_| count == 2 && kind == "mesh"));
            format!("kind = '{kind}'\ndims = {dims:?}\nhosts_per_router = {hosts}")
        }
        "fat-tree" => format!("kind = 'fat-tree'\nk = 4\nhosts_per_router = {hosts}"),
        "leaf-spine" => {
            let (leaves, spines) = (dice.between(2, 5), dice.between(1, 3));
            format!(
                "kind = 'leaf-spine'\nleaves = {leaves}\nspines = {spines}\nhosts_per_router = {}",
                hosts + 1
            )
        }
        "rail" => {
            let (servers, rails) = (dice.between(2, 5), dice.between(2, 3));
            format!(
                "kind = 'rail'\nservers = {servers}\nrails = {rails}\nspines = {hosts}\nhosts_per_router = {}",
                dice.between(2, 5)
            )
        }
        "dragonfly" => {
            let (routers, links) = dice.one_of(&[(2, 1), (2, 2), (3, 1), (4, 1)]);
            format!(
                "kind = 'dragonfly'\nrouters_per_group = {routers}\nglobal_links = {links}\nhosts_per_router = {hosts}"
            )
        }
        _ => "kind = 'custom'".into(),
    };
    (keys, algorithms)
}

/// The links of a random tree with some more across it, and of its hosts.
fn any_graph(dice: &mut Dice) -> Vec<[String; 2]> {
    let routers = dice.between(2, 10);
    let mut pairs = Vec::new();
    for to in 1..routers {
        let parent = dice.between(0, to - 1);
        pairs.extend(
            (0..to).filter(|&from| from == parent || dice.chance(0.2)).map(|from| [from, to]),
        );
    }
    let mut links = Vec::from_iter(pairs.iter().map(|ends| ends.map(|end| format!("r{end}"))));
    links.extend(
        (0..dice.between(2, 10))
            .map(|host| [format!("r{}", dice.between(0, routers - 1)), format!("h{host}")]),
    );
    links
}

/// Gives the links of a shape, and the number of its hosts.
fn links_of(shape: &str) -> (Vec<[String; 2]>, usize) {
    let plan = Plan::new(
        Settings { topology: toml::from_str(shape).unwrap(), ..Default::default() },
        &Default::default(),
        &xorfabric_dataplane::Mechanisms::default(),
    )
    .unwrap();
    (
        plan.tables.links().map(|(link, _)| link.ends().map(|end| end.to_string())).collect(),
        plan.adapters().len(),
    )
}

fn is_to_host(ends: &[String; 2]) -> bool {
    ends[1].starts_with('h')
}

/// The keys that make one link unlike the others.
fn odd_link(dice: &mut Dice, rate: u64, may_lose: bool) -> String {
    let mut keys = dice.maybe(0.5, |dice| format!("rate = {}", rate * dice.one_of(&[1, 2, 8]) / 4));
    keys += &dice.maybe(0.4, |dice| format!("delay = {}", dice.time(&[0.0, 1.0, 6.0])));
    keys += &dice.maybe(0.3, |dice| format!("jitter = {}", dice.time(&[0.1, 2.0])));
    if may_lose {
        keys +=
            &format!("loss = {}\nloss_control = {}\n", dice.one_of(&[0.01, 0.1]), dice.chance(0.4));
    }
    keys
}

/// The entry that gives the link between these `ends`, which has these `keys`, another rate and delay on its way back.
fn other_direction(dice: &mut Dice, [a, b]: &[String; 2], keys: &str, rate: u64) -> String {
    let shared =
        keys.lines().filter(|line| !line.starts_with("rate") && !line.starts_with("delay"));
    let (rate, delay) = (rate * dice.one_of(&[1, 10, 40]) / 10, dice.time(&[0.0, 3.0]));
    format!(
        "[[topology.link]]\nends = {:?}\nrate = {rate}\ndelay = {delay}\n{}\n",
        [b, a],
        Vec::from_iter(shared).join("\n")
    )
}

/// Gives the section, and whether it makes every class lossless.
fn flow_control(dice: &mut Dice, classes: &[u64]) -> (String, bool) {
    let kind = dice.one_of(&["pfc", "pfc", "f-pfc", "credit", "credit", "none", "trim", "trim"]);
    let can_be_lossless = !matches!(kind, "none" | "trim");
    let mut keys = format!("[flow_control]\nkind = '{kind}'\n");
    keys += &match dice.between(0, 3) {
        0 => String::new(),
        1 if can_be_lossless => format!("xoff = {}\n", dice.frames(&[2, 3, 8, 20])),
        _ if kind == "trim" => format!("buffer = {}\n", dice.frames(&[4, 8, 24])),
        _ => format!(
            "buffer = {}\nsharing = '{}'\n",
            dice.frames(&[24, 40, 80]),
            dice.one_of(&["dynamic", "static"])
        ),
    };
    let is_mixed = can_be_lossless && classes.len() > 1 && dice.chance(0.3);
    keys +=
        &dice.maybe(f64::from(is_mixed), |dice| format!("lossless = [{}]", dice.one_of(classes)));
    keys += &dice.maybe(0.2, |dice| format!("watchdog = {}", dice.time(&[100.0, 400.0])));
    keys += &dice.maybe(0.2, |_| "pause_encoding = 'private'".into());
    (keys, can_be_lossless && !is_mixed)
}

fn mechanisms(dice: &mut Dice, has_uet: bool, may_spread: bool) -> String {
    let mut keys = dice.maybe(0.6, |dice| {
        let drain = dice.one_of(&["xor", "xor", "segment", "segment", "detour"]);
        let protect = drain != "detour" && dice.chance(0.4);
        // These runs are too short and too busy for much to be coded otherwise.
        format!(
            "[coding]\ndrain = '{drain}'\nprotect = {protect}\ngreedy = {}\n",
            dice.chance(0.85)
        ) + &dice.maybe(0.4, |dice| format!("group = {}", dice.between(2, 8)))
            + &dice.maybe(0.4, |dice| format!("budget = {}", dice.time(&[8.0, 60.0, 300.0])))
    });
    keys += &dice.maybe(0.5, |dice| {
        format!(
            "[repair]\nsegment = {}\n",
            dice.one_of(&["'dynamic'", "'dynamic'", "1", "4", "64"])
        ) + &dice.maybe(if may_spread { 0.6 } else { 0.0 }, |dice| {
            let scheme = dice.one_of(&["code", "code", "duplicate"]);
            format!("paths = {}\nscheme = '{scheme}'", dice.one_of(&["2", "3", "'all'"]))
        })
    });
    keys += &dice.maybe(0.5, |dice| {
        let algorithm = match has_uet && dice.chance(0.6) {
            true => dice.one_of(&["nscc", "rccc", "nscc+rccc"]),
            false => dice.one_of(&["cmdpd", "dcqcn", "hpcc", "timely", "dctcp", "nscc", "swift"]),
        };
        format!("[rate_control]\nalgorithm = '{algorithm}'")
    });
    keys += &dice.maybe(0.4, |_| "[telemetry]\nint = true".into());
    keys += &dice.maybe(0.1, |_| "[ecn]\nmarking = true".into());
    keys + &dice.maybe(0.5, |dice| {
        format!("[adapter]\nbuffer = {}\nclock_offset = '1s'", dice.frames(&[2, 20]))
    })
}

/// The keys that say what carries a traffic's flows.
fn carrier(dice: &mut Dice) -> String {
    dice.maybe(0.6, |dice| {
        format!(
            "transport = 'uet'\nspray = '{}'",
            dice.one_of(&["mixed", "oblivious", "bitmap", "reps", "none"])
        )
    }) + &dice.maybe(0.6, |dice| format!("adapter = {}", dice.one_of(&["'all'", "'all'", "1"])))
}

/// A collective among some of the `hosts`, in packets of this `size`.
fn collective(dice: &mut Dice, hosts: usize, size: u64) -> String {
    let (op, algorithm) = match dice.one_of(&[
        "all-reduce",
        "broadcast",
        "all-gather",
        "reduce-scatter",
        "all-to-all",
    ]) {
        _ if dice.chance(0.4) => (dice.one_of(&["all-reduce", "broadcast"]), "in-network"),
        op @ ("all-reduce" | "broadcast") => {
            (op, dice.one_of(&["ring", "halving-doubling", "direct", "tree"]))
        }
        op => (op, dice.one_of(&["ring", "halving-doubling", "direct"])),
    };
    format!(
        "from = 'h0-h{}'\ncollective = {{ op = '{op}', algorithm = '{algorithm}', size = {}, rounds = 2 }}\nsize = {size}",
        dice.between(1, hosts.min(9) as u64 - 1),
        dice.between(1, 80) * size
    )
}

/// Gives the entries, and whether any is of flows.
fn traffic(dice: &mut Dice, hosts: usize, classes: &[u64]) -> (String, bool) {
    let (mut text, mut has_flows) = (String::new(), false);
    for number in 0..dice.between(classes.len() as u64, 3) as usize {
        let who = match dice.one_of(&["incast", "incast", "uniform", "permutation", "tornado"]) {
            "incast" => {
                let to = dice.between(0, hosts as u64 - 1);
                let from =
                    (1..hosts.min(7) as u64).map(|step| format!("h{}", (to + step) % hosts as u64));
                format!("from = {:?}\nto = 'h{to}'", Vec::from_iter(from))
            }
            "tornado" if hosts > 4 => "pattern = 'neighbor'".into(),
            "uniform" => "pattern = 'uniform'".into(),
            _ => "pattern = 'permutation'".into(),
        };
        let any = dice.between(46, dice.mtu);
        let size = dice.one_of(&[46, 64, any, any, dice.mtu, dice.mtu]);
        // Short packets come in one burst of the same number, so that they take no longer to simulate.
        let stop = DURATION * dice.frame_time * (3 * size).min(dice.mtu) / dice.mtu;
        let what = match dice.between(1, 10) {
            1..=3 => {
                has_flows = true;
                let bytes = dice.between(1, 40) * size;
                format!(
                    "{who}\nflows = {{ size = {bytes} }}\nsize = {}\n{}",
                    size.max(100),
                    carrier(dice)
                )
            }
            4 => {
                has_flows = true;
                format!("{}\n{}", collective(dice, hosts, size.max(100)), carrier(dice))
            }
            _ => format!(
                "{who}\nsize = {size}\nload = {}\narrivals = '{}'\nstop = '{stop}ns'",
                dice.one_of(&[0.6, 1.0, 1.5]),
                dice.one_of(&["constant", "poisson"])
            ),
        };
        let class = classes[number % classes.len()];
        writeln!(text, "[[traffic]]\nname = 't{number}'\nclass = {class}\n{what}").unwrap();
    }
    (text, has_flows)
}

/// A storm never ends by itself, and a flow never gives up, so with either a fault `must_end`.
fn faults(dice: &mut Dice, links: &[[String; 2]], must_end: bool) -> String {
    let (mut text, mut targets) = (String::new(), Vec::new());
    for _ in 0..dice.between(1, 3) {
        let ends = &links[dice.between(0, links.len() as u64 - 1) as usize];
        let action = dice.one_of(&["down", "down", "blackhole", "pause-storm", "degrade"]);
        let target = match action != "pause-storm" && dice.chance(0.25) {
            true => format!("router = '{}'", ends[0]),
            false => format!("link = {ends:?}"),
        };
        if targets.contains(&target) {
            continue;
        }
        let start = if dice.chance(0.2) { 0 } else { dice.between(1, DURATION * dice.frame_time) };
        writeln!(text, "[[fault]]\n{target}\naction = '{action}'\nat = '{start}ns'").unwrap();
        text += &dice.maybe(f64::from(action == "degrade"), |dice| {
            let rate = dice.mtu * 8_000_000_000 / dice.frame_time / dice.one_of(&[5, 20]);
            format!("rate = {rate}\nloss = {}", dice.one_of(&[0.0, 0.05]))
        });
        if must_end || action == "pause-storm" || dice.chance(0.5) {
            let end = start + dice.between(1, 4 * DURATION * dice.frame_time);
            writeln!(text, "[[fault]]\n{target}\naction = 'up'\nat = '{end}ns'").unwrap();
        }
        targets.push(target);
    }
    text
}

pub(super) fn draw(case: u64) -> Drawn {
    let dice = &mut Dice { rng: Rng::new(1, "combinations", case), frame_time: 0, mtu: 0 };
    let rate = dice.one_of(&[100, 1000, 10_000, 100_000]) * 1_000_000;
    dice.mtu = dice.one_of(&[576, 1500, 1500, 1500, 4000, 9000]);
    dice.frame_time = dice.mtu * 8_000_000_000 / rate;

    let mut text = String::new();

    let (shape, algorithms) = shape(dice);
    let is_custom = shape.contains("custom");
    let (links, hosts) = if is_custom {
        let links = any_graph(dice);
        let hosts = links.iter().filter(|ends| is_to_host(ends)).count();
        (links, hosts)
    } else {
        links_of(&shape)
    };
    let (has_loss, has_faults) = (dice.chance(0.2), dice.chance(0.35));
    let delay = dice.time(&[0.0, 0.1, 0.1, 1.0, 4.0]);
    writeln!(text, "[topology]\n{shape}\nrate = {rate}\nmtu = {}\ndelay = {delay}", dice.mtu)
        .unwrap();
    text += &dice.maybe(0.2, |dice| format!("host_rate = {}", rate * dice.one_of(&[1, 4]) / 2));
    text += &dice.maybe(f64::from(has_loss) / 2.0, |_| "loss = 0.01".into());
    let odd_share = if has_loss { 0.2 } else { dice.one_of(&[0.0, 0.0, 0.2]) };
    for ends in &links {
        let keys =
            dice.maybe(odd_share, |dice| odd_link(dice, rate, has_loss && !is_to_host(ends)));
        if is_custom || !keys.is_empty() {
            write!(text, "[[topology.link]]\nends = {ends:?}\n{keys}").unwrap();
        }
        if !keys.is_empty() && dice.chance(0.5) {
            text += &other_direction(dice, ends, &keys, rate);
        }
    }
    for host in (1..hosts).filter(|_| is_custom) {
        let ends = [format!("h{}", dice.between(0, host as u64 - 1)), format!("h{host}")];
        text += &dice.maybe(0.15, |dice| {
            format!("[[topology.link]]\nends = {ends:?}\n{}", odd_link(dice, rate, has_loss))
        });
    }

    let algorithm = if dice.chance(0.03) { "shortest" } else { dice.one_of(&algorithms) };
    let granularity = dice.one_of(&["flowlet", "packet"]);
    writeln!(text, "[routing]\nalgorithm = '{algorithm}'\ngranularity = '{granularity}'").unwrap();

    let classes = if dice.chance(0.3) { vec![0, dice.between(1, 7)] } else { vec![0] };
    let (flow_control, is_lossless) = flow_control(dice, &classes);
    let (traffic, has_flows) = traffic(dice, hosts, &classes);
    // Most other fabrics have too few paths for parity, or too few lanes.
    let may_spread = (classes.len() == 1 || shape.contains("fat-tree")) && links.len() > hosts * 2
        || dice.chance(0.01);
    let mechanisms = mechanisms(dice, traffic.contains("'uet'"), may_spread);
    text += &(flow_control + &mechanisms + &traffic);
    text += &dice.maybe(f64::from(has_faults), |dice| faults(dice, &links, has_flows));

    text += &dice.maybe(0.2, |dice| {
        let link = &links[dice.between(0, links.len() as u64 - 1) as usize];
        // A further adapter has a name in the tables, but none in a result.
        let chosen = Vec::from_iter(Some(link).filter(|ends| !is_to_host(ends)));
        format!("[report]\nlinks = {chosen:?}\nflows = [['h0', 'h1'], ['h1', 'h0']]")
    });
    let duration = DURATION * dice.frame_time;
    let drain_timeout = DRAIN_TIMEOUT * dice.frame_time;
    Drawn {
        text: format!(
            "seed = {case}\nduration = '{duration}ns'\ndrain_timeout = '{drain_timeout}ns'\n{text}"
        ),
        is_lossless: is_lossless && !has_loss && !has_faults,
        end_ns: duration + drain_timeout,
    }
}
