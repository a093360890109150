//! The scenario for an experiment of HPCC's or ConWeave's ns-3 simulator. A default here is the simulator's own.

mod config;
mod congestion;

use std::collections::BTreeMap;
use std::path::Path;

use toml::Table;
use xorfabric_proto::wire::flow::HEADERS_LEN;

use xorfabric_proto::{Bytes, Time};

use self::config::Config;
use super::draft::{self, load, table};
use crate::import::{self, Described, Imported, Text};
use crate::scenario::Supply;
use crate::{Case, Error};

/// The smallest and the largest MTU of a scenario.
const MTUS: [i64; 2] = [576, 9000];
const SECOND: Time = Time::millis(1000);
/// ConWeave's simulator ends this long after its last flow may start.
const CONWEAVE_DRAIN: Time = Time::millis(100);
const CONWEAVE_ALPHA: f64 = 1.0 / 16.0;
const CONWEAVE_KEYS: &[&str] = &[
    "CONWEAVE_DEFAULT_VOQ_WAITING_TIME",
    "CONWEAVE_EXTRA_VOQ_FLUSH_TIME",
    "CONWEAVE_PATH_PAUSE_TIME",
    "CONWEAVE_REPLY_TIMEOUT_EXTRA",
    "CONWEAVE_TX_EXPIRY_TIME",
];

/// Returns the text of the scenario for the `config.txt` at `path`, once that scenario has passed its checks.
pub(super) fn convert(
    text: &Text,
    path: &Path,
    warnings: &mut Vec<String>,
) -> Result<String, Error> {
    let config = Config::new(text)?;
    let scenario = scenario(&config, path)?;
    warnings.extend(config.into_warnings());
    Ok(scenario)
}

fn scenario(config: &Config, path: &Path) -> Result<String, Error> {
    // The simulators read these keys, and then make no use of them.
    config.skip(&["DATA_RATE", "LINK_DELAY", "LOAD", "PAUSE_TIME", "USE_DYNAMIC_PFC_THRESHOLD"]);
    let sign =
        ["FLOWGEN_STOP_TIME", "LB_MODE", "ENABLE_PFC"].into_iter().find(|key| config.has(key));
    let is_conweave = sign.is_some();
    if let Some(key) = sign {
        config.warn(format!("the file has {key}, so it gets the defaults of ConWeave's simulator"));
    }
    let [topology_file, flow_file] =
        [config.file("TOPOLOGY_FILE", path)?, config.file("FLOW_FILE", path)?];
    let topology_text = draft::read(&topology_file)?;
    let Described::Links(links) =
        import::topology(&topology_text, Time::ZERO, Default::default(), &mut Vec::new())?
    else {
        return Err(topology_text.lacks("list of links", "give the simulator's own topology file"));
    };

    let size = config.whole("PACKET_PAYLOAD_SIZE", 1000)? + HEADERS_LEN as i64;
    let most = MTUS[1] - HEADERS_LEN as i64;
    if let Some(row) =
        config.row("PACKET_PAYLOAD_SIZE").filter(|_| size == HEADERS_LEN as i64 || size > MTUS[1])
    {
        return Err(
            row.refuse("no packet can have this payload", format!("give 1 to {most} bytes"))
        );
    }
    let mut topology = table!(
        "kind" = "file",
        "path" = &*topology_file.to_string_lossy(),
        "mtu" = size.max(MTUS[0])
    );
    topology.extend(losses(config, &links)?);
    let flows = table!("file" = &*flow_file.to_string_lossy());
    let duration = match is_conweave {
        true => config.time("FLOWGEN_STOP_TIME", 2.5, SECOND)? + CONWEAVE_DRAIN,
        false => config.time("SIMULATOR_STOP_TIME", 3.01, SECOND)?,
    };
    let mut scenario = table!(
        "seed" = config.whole("RANDOM_SEED", 1)?,
        "duration" = duration.to_string(),
        "drain_timeout" = "0s",
        "topology" = topology,
        "flow_control" = flow_control(config, is_conweave)?,
        "traffic" = vec![table!("name" = "flows", "size" = size, "flows" = flows)],
    );
    let case = load(&scenario, path)?.1;
    scenario.extend(timing(&case, duration));
    let base_rtt = case.plan.tables.adapters[0].paths.usual.base_rtt;
    let rates = links.links.iter().filter_map(|link| link.rate).collect();
    scenario.extend(congestion::sections(config, is_conweave, base_rtt, &rates)?);
    scenario.extend(fault(config, &links)?);
    check_transport(config)?;

    let (text, case) = load(&scenario, path)?;
    let algorithm = &case.scenario.routing.algorithm;
    if config.whole("LB_MODE", 0)? != 0 {
        config.lacks(
            "LB_MODE",
            format!(
                "routing is `{algorithm}`; see `routing.granularity` for flowlets and spraying"
            ),
        );
    } else if algorithm != "ecmp" {
        config.warn(format!(
            "the simulator's ECMP could deadlock on this topology, so routing is `{algorithm}`"
        ));
    }
    config.skip(CONWEAVE_KEYS);
    case.warnings.iter().for_each(|warning| config.warn(warning.clone()));
    Ok(text)
}

/// Returns the keys that make rates count only while flows arrive, in a run that still ends at `stop`. The simulators
/// idle for two seconds before that, and usually for long after it.
fn timing(case: &Case, stop: Time) -> Table {
    let Some(Supply::Listed(all)) = case.streams[0].flows().map(|flows| &flows.supply) else {
        return Table::new();
    };
    let starts = || all.iter().map(|flow| flow.start).filter(|&start| start < stop);
    let Some((first, last)) = starts().min().zip(starts().max()) else { return Table::new() };
    // Flows that all start at once get the time that the busiest destination needs at least.
    let mut received = BTreeMap::new();
    for flow in all.iter().filter(|_| first == last) {
        let bytes = received.entry(flow.ends[1]).or_insert(0u64);
        *bytes = bytes.saturating_add(flow.bytes);
    }
    let rate = case.plan.tables.adapters[0].link.nominal_rate();
    let span = rate.time_for(received.into_values().max().unwrap_or(0)).max(Time::nanos(1));
    let duration = stop.min(last + span);
    table!(
        "warmup" = first.to_string(),
        "duration" = duration.to_string(),
        "drain_timeout" = (stop - duration).to_string(),
    )
}

fn flow_control(config: &Config, is_conweave: bool) -> Result<Table, Error> {
    let mut keys = table!("kind" = if config.flag("ENABLE_PFC", true)? { "pfc" } else { "none" });
    match config.whole("BUFFER_SIZE", if is_conweave { 0 } else { 16 })? {
        0 => config.lacks("BUFFER_SIZE", "routers have the default buffer"),
        mebibytes => keys.extend(table!(
            "switch_buffer" = Bytes::new((mebibytes as u64).saturating_mul(1 << 20)).to_string()
        )),
    }
    if is_conweave {
        // Without PFC, its limit is that of the egress queue, whose alpha is 1.
        keys.extend(table!(
            "alpha" = if config.flag("ENABLE_PFC", true)? { CONWEAVE_ALPHA } else { 1.0 }
        ));
    }
    Ok(keys)
}

/// Returns an entry of `[[topology.link]]` for each link to which `ERROR_RATE_PER_LINK` applies.
fn losses(config: &Config, topology: &Imported) -> Result<Table, Error> {
    let loss = config.number("ERROR_RATE_PER_LINK", 0.0)?;
    let lossless = topology.links.iter().filter(|link| link.loss.is_none() && loss > 0.0);
    let entries: Vec<_> =
        lossless.map(|link| table!("ends" = link.ends.clone(), "loss" = loss)).collect();
    Ok(if entries.is_empty() { Table::new() } else { table!("link" = entries) })
}

fn fault(config: &Config, topology: &Imported) -> Result<Table, Error> {
    let start = config.time("FLOWGEN_START_TIME", 2.0, SECOND)?;
    let Some(row) = config.row("LINK_DOWN") else { return Ok(Table::new()) };
    let micros = row.whole(1, "time")?;
    if micros == 0 {
        return Ok(Table::new());
    }
    let numbers = [row.whole(2, "first node")?, row.whole(3, "second node")?];
    let ends: Vec<_> = numbers.iter().filter_map(|&number| topology.name_of(number)).collect();
    if !topology.links.iter().any(|link| link.ends.iter().all(|end| ends.contains(end))) {
        return Err(row.refuse(
            format!("no link joins {} and {}", numbers[0], numbers[1]),
            "name two neighbours",
        ));
    }
    Ok(table!(
        "fault" =
            vec![table!("link" = ends, "at" = (start + Time::micros(1) * micros).to_string())]
    ))
}

fn check_transport(config: &Config) -> Result<(), Error> {
    config.carries_only("ENABLE_IRN", [false, false], "flows use go-back-N")?;
    config.carries_only(
        "L2_BACK_TO_ZERO",
        [false, false],
        "a flow goes back only to its first missing packet",
    )?;
    config.skip(&["L2_CHUNK_SIZE"]);
    if config.whole("L2_ACK_INTERVAL", 1)? != 1 {
        config.lacks("L2_ACK_INTERVAL", "a packet gets an ACK whenever the algorithm needs one");
    }
    Ok(())
}
