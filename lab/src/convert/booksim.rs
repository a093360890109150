//! The scenario for a configuration of BookSim 2. A default here is BookSim's own.
//!
//! A cycle becomes a microsecond, in which a link carries one flit. A packet is a jumbo frame, so that its framing takes
//! next to nothing of the link.

use std::fmt::Display;
use std::path::Path;

use toml::{Table, Value};
use xorfabric_proto::{Bytes, Rate, Time};

use super::draft::{self, table};
use crate::Error;
use crate::import::booksim::{self, Config};
use crate::import::{Described, Text};

const CYCLE: Time = Time::micros(1);
const PACKET_BYTES: u64 = 9000;
/// The stages of BookSim's router, each with its default number of cycles.
const PIPELINE: [(&str, u32); 6] = [
    ("routing_delay", 1),
    ("vc_alloc_delay", 1),
    ("sw_alloc_delay", 1),
    ("st_prepare_delay", 0),
    ("st_final_delay", 1),
    ("output_delay", 0),
];
/// The cycles of a Dragonfly's local and global channels.
const DRAGONFLY_CHANNELS: [u32; 2] = [10, 100];

struct Converter<'a> {
    config: Config<'a>,
    /// BookSim's name for the topology.
    shape: String,
    /// The flits of a packet.
    flits: u32,
    warnings: &'a mut Vec<String>,
}

/// Returns the text of the scenario for the configuration `text` at `path`, once that scenario has passed its checks.
pub(super) fn convert(
    text: &Text,
    path: &Path,
    warnings: &mut Vec<String>,
) -> Result<String, Error> {
    let config = Config::new(text)?;
    let shape = config.word("topology", "torus").to_lowercase();
    let mut own = Converter { flits: config.whole("packet_size", 1, 1)?, config, shape, warnings };

    let period = CYCLE * own.config.whole("sample_period", 1000, 1)?.into();
    let warmup = own.config.whole("warmup_periods", 3, 0)?;
    let periods = own.config.whole("max_samples", 10, 1)?.max(warmup + 1);
    let mut scenario = table!(
        "seed" = own.seed(),
        "warmup" = (period * warmup.into()).to_string(),
        "duration" = (period * periods.into()).to_string(),
        "topology" = own.topology(path)?,
        "routing" = own.routing(),
        "flow_control" = table!("kind" = "credit"),
    );
    let fabric = draft::load(&scenario, path)?.1;
    let common = &fabric.plan.tables.common;
    scenario.extend(table!(
        "flow_control" = own.flow_control(common.lanes.per_class(), common.max_frame())?,
        "traffic" = vec![own.traffic(fabric.plan.adapters().len())?],
    ));

    let (scenario, case) = draft::load(&scenario, path)?;
    let unused = own
        .config
        .unused()
        .into_iter()
        .map(|key| format!("{} is not carried over", own.config.quote(key)));
    // A topology that is read from the configuration itself warns that `import` would carry over more.
    let of_case = case.warnings.into_iter().filter(|warning| !warning.contains("xorfabric import"));
    own.warnings.extend(unused.chain(of_case));
    Ok(format!(
        "# A microsecond stands for one of BookSim's cycles, and `load` for its flits per node and cycle.\n{scenario}"
    ))
}

impl Converter<'_> {
    /// Warns that the setting `key` is not carried over, and says what the scenario does `instead`.
    fn lacks(&mut self, key: &str, instead: impl Display) {
        self.warnings.push(format!("{} is not carried over: {instead}", self.config.quote(key)));
    }

    fn seed(&mut self) -> u32 {
        self.config.word("seed", "1").parse().unwrap_or_else(|_| {
            self.lacks("seed", "the seed is 1");
            1
        })
    }

    fn topology(&mut self, path: &Path) -> Result<Table, Error> {
        let in_file = |path: &Path| table!("kind" = "file", "path" = &*path.to_string_lossy());
        let mut keys = if self.shape == "anynet" {
            let name = self.config.word("network_file", "");
            in_file(&draft::find(name, path).ok_or_else(|| {
                let cause = format!("there is no `network_file` called `{name}`");
                self.config.refuse(
                    "network_file",
                    cause,
                    "run this in the folder in which BookSim runs",
                )
            })?)
        } else if let Described::Kind(shape) = booksim::topology(&self.config)? {
            let mut keys = Table::try_from(shape).map_err(Error::failed)?;
            keys.retain(|key, _| !matches!(key, "loss" | "link" | "rate" | "delay" | "mtu"));
            keys
        } else {
            in_file(path)
        };
        let rate = Rate::bps(PACKET_BYTES * 8 * 1_000_000 / u64::from(self.flits));
        keys.extend(table!("rate" = rate.to_string(), "mtu" = PACKET_BYTES as i64));
        keys.extend(self.delays()?);
        Ok(keys)
    }

    /// Returns the delays with which a packet crosses an idle fabric in BookSim's time. BookSim's routers take some
    /// cycles and cut through. Ours take none, but store and forward, so a link gets what remains after its packet.
    fn delays(&mut self) -> Result<Table, Error> {
        if self.shape == "anynet" {
            self.lacks("routing_delay", "links have the latencies of the anynet file, and routers add only the time to store a packet");
            return Ok(table!("delay" = CYCLE.to_string()));
        }
        let stages = PIPELINE.iter().map(|&(key, default)| self.config.whole(key, default, 0));
        let pipeline = stages.sum::<Result<u32, _>>()?;
        let channel = match &self.shape[..] {
            "dragonflynew" => DRAGONFLY_CHANNELS[0],
            "torus" => 1 + self.config.whole("use_noc_latency", 1, 0)?.min(1),
            "cmesh" | "flatfly" => {
                self.lacks("use_noc_latency", "each channel takes one cycle, whatever its length");
                1
            }
            _ => 1,
        };
        if self.shape == "cmesh" {
            self.warnings
                .push("the express channels at the edges of BookSim's cmesh are left out".into());
        }
        if self.flits > pipeline + channel {
            self.warnings.push(format!(
                "routers store and forward, so each hop takes {} cycles more than in BookSim, whose routers cut through",
                self.flits - pipeline - channel
            ));
        }
        let delay = |channel: u32| CYCLE * (pipeline + channel).saturating_sub(self.flits).into();
        // The hosts' two links share the time of one router, and the cycles in which a flit is injected and ejected.
        let host_delay = (delay(1) + CYCLE * 2) / 2;
        let mut keys =
            table!("delay" = delay(channel).to_string(), "host_delay" = host_delay.to_string());
        if self.shape == "dragonflynew" {
            keys.extend(table!("global_delay" = delay(DRAGONFLY_CHANNELS[1]).to_string()));
        }
        Ok(keys)
    }

    fn routing(&mut self) -> Table {
        let function = self.config.word("routing_function", "none").to_lowercase();
        let is_grid = matches!(&self.shape[..], "mesh" | "torus" | "cmesh");
        // BookSim's receivers take packets in any order.
        let adaptive = || table!("algorithm" = "adaptive", "in_order" = false);
        match &function[..] {
            "dor" | "dor_no_express" | "dim_order" | "dim_order_ni" | "dim_order_pni"
            | "dim_order_bal"
                if is_grid =>
            {
                table!("algorithm" = "dor")
            }
            "min_adapt" | "anca" => adaptive(),
            "ugal" if self.shape == "dragonflynew" => adaptive(),
            "nca" | "ran_min" => {
                table!("algorithm" = "ecmp", "granularity" = "packet", "in_order" = false)
            }
            "min" if !is_grid => table!("algorithm" = "ecmp"),
            "none" | "dest_tag" => table!("algorithm" = "auto"),
            _ => {
                self.lacks("routing_function", "routing is `adaptive`");
                adaptive()
            }
        }
    }

    /// Returns credits for as many packets as a port's virtual channels hold together, split among our `lanes`.
    fn flow_control(&mut self, lanes: usize, frame: usize) -> Result<Table, Error> {
        const LEAST_PACKETS: u64 = 2;
        let flits = match self.config.word("buf_size", "-1") {
            "-1" => {
                u64::from(self.config.whole("num_vcs", 16, 1)?)
                    * u64::from(self.config.whole("vc_buf_size", 8, 1)?)
            }
            _ => self.config.whole("buf_size", 1, 1)?.into(),
        };
        let packets = flits / u64::from(self.flits) / lanes as u64;
        if packets < LEAST_PACKETS {
            self.lacks(
                "vc_buf_size",
                format!("each lane has room for {LEAST_PACKETS} whole packets"),
            );
        }
        let room = Bytes::new(packets.max(LEAST_PACKETS).saturating_mul(frame as u64));
        Ok(table!("kind" = "credit", "xoff" = room.to_string()))
    }

    fn traffic(&mut self, hosts: usize) -> Result<Table, Error> {
        let counts_flits = self.config.whole("injection_rate_uses_flits", 0, 0)? != 0;
        let rate = self.config.number("injection_rate", 0.1)?;
        let mut load =
            (rate * if counts_flits { 1.0 } else { self.flits.into() } * 1e9).round() / 1e9;
        if self.config.word("sim_type", "latency") == "batch" {
            self.lacks(
                "sim_type",
                "each host sends at the full rate of its link for all of `duration`",
            );
            load = 1.0;
        }
        if self.config.word("injection_process", "bernoulli") != "bernoulli" {
            self.lacks(
                "injection_process",
                "arrivals are Poisson; see `burst` for traffic that goes on and off",
            );
        }
        let mut keys = table!("name" = "all");
        keys.extend(self.pattern(hosts)?);
        keys.extend(table!("load" = load, "size" = PACKET_BYTES as i64, "arrivals" = "poisson"));
        Ok(keys)
    }

    /// Returns the keys that say who sends to whom, among so many `hosts`.
    fn pattern(&mut self, hosts: usize) -> Result<Table, Error> {
        let written = self.config.word("traffic", "uniform").to_lowercase();
        let (name, arguments) = written.split_once('(').unwrap_or((&written, ""));
        let is_grid = matches!(&self.shape[..], "mesh" | "torus");
        let pattern = match name.trim() {
            "uniform" => "uniform",
            "randperm" => "permutation",
            "bitcomp" => "bit-complement",
            "transpose" => "transpose",
            "bitrev" => "bit-reverse",
            "shuffle" => "shuffle",
            "tornado" if is_grid => "tornado",
            "neighbor" if is_grid => "neighbor",
            "bad_dragon" if self.shape == "dragonflynew" => {
                self.lacks(
                    "traffic",
                    "each host sends to one host of the next group, not to all of them",
                );
                "shift"
            }
            "hotspot" => return self.hot_spots(arguments, hosts),
            _ => {
                self.lacks("traffic", "the pattern is `uniform`");
                "uniform"
            }
        };
        if matches!(&self.shape[..], "cmesh" | "flatfly")
            && matches!(pattern, "transpose" | "bit-reverse" | "shuffle")
        {
            self.warnings.push(format!("hosts are numbered router by router, not row by row as in BookSim, so `{pattern}` pairs other hosts"));
        }
        Ok(table!("pattern" = pattern))
    }

    /// Returns the keys for `hotspot({nodes},{weights})`, whose text after the bracket is `arguments`.
    fn hot_spots(&mut self, arguments: &str, hosts: usize) -> Result<Table, Error> {
        let (nodes, weights) = arguments.split_once('}').unwrap_or((arguments, ""));
        let host = |node: &str| {
            Some(Value::from(format!(
                "h{}",
                node.trim().parse::<usize>().ok().filter(|&node| node < hosts)?
            )))
        };
        let targets = nodes
            .trim_matches(['{', ')', ' '])
            .split(',')
            .map(host)
            .collect::<Option<Vec<_>>>()
            .ok_or_else(|| {
                self.config.refuse(
                    "traffic",
                    "these hot spots are no nodes of the topology",
                    "write them as in `hotspot({0,5})`",
                )
            })?;
        if weights.contains(|c: char| c.is_ascii_digit()) {
            self.lacks("traffic", "all hot spots have the same weight");
        }
        Ok(table!("from" = format!("h0-h{}", hosts - 1), "to" = targets))
    }
}
