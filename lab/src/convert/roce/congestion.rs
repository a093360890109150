//! The congestion control and the ECN thresholds of a `config.txt`. A default here is the simulator's own.

use std::collections::BTreeSet;

use toml::Table;
use xorfabric_proto::{Bytes, Rate, Time};

use super::config::Config;
use crate::Error;
use crate::convert::draft::table;

const MICROSECOND: Time = Time::micros(1);
/// The keys that only some algorithms read.
const PARAMETERS: &[&str] = &[
    "ALPHA_RESUME_INTERVAL",
    "CLAMP_TARGET_RATE",
    "DCTCP_RATE_AI",
    "ENABLE_QCN",
    "EWMA_GAIN",
    "FAST_REACT",
    "FAST_RECOVERY_TIMES",
    "GLOBAL_T",
    "INT_MULTI",
    "KMAX_MAP",
    "KMIN_MAP",
    "MI_THRESH",
    "MULTI_RATE",
    "PINT_LOG_BASE",
    "PINT_PROB",
    "PMAX_MAP",
    "RATE_AI",
    "RATE_DECREASE_INTERVAL",
    "RATE_HAI",
    "RP_TIMER",
    "SAMPLE_FEEDBACK",
    "U_TARGET",
    "VAR_WIN",
];

/// Returns the sections `[rate_control]` and `[ecn]`, for a fabric with this `base_rtt` and links of these `rates`.
pub(super) fn sections(
    config: &Config,
    is_conweave: bool,
    base_rtt: Time,
    rates: &BTreeSet<Rate>,
) -> Result<Table, Error> {
    config.skip(PARAMETERS);
    let window = match (config.flag("HAS_WIN", true)?, config.flag("VAR_WIN", false)?) {
        (false, _) => "none",
        (true, false) => "fixed",
        (true, true) => "scaled",
    };
    if window != "none" {
        config.carries_only(
            "GLOBAL_T",
            [true, true],
            "every window is sized by the longest path",
        )?;
    }
    config.carries_only("RATE_BOUND", [true, true], "senders are paced")?;
    let min_rate = config.rate("MIN_RATE")?.unwrap_or(Rate::bps(100_000_000));
    if !config.has("CC_MODE") {
        config.warn("the file has no CC_MODE, so the algorithm is DCQCN".into());
    }
    let (algorithm, mut keys) = match config.whole("CC_MODE", 1)? {
        1 => ("dcqcn", dcqcn(config, is_conweave)?),
        3 => ("hpcc", hpcc(config, base_rtt, window)?),
        7 => ("timely", timely(config)?),
        8 => ("dctcp", dctcp(config, base_rtt)?),
        10 => {
            config.lacks("CC_MODE", "HPCC has its full telemetry, and not PINT");
            ("hpcc", hpcc(config, base_rtt, window)?)
        }
        _ => {
            config.lacks("CC_MODE", "there is no rate control");
            return Ok(Table::new());
        }
    };
    keys.extend(table!("min_rate" = min_rate.to_string()));
    if algorithm != "hpcc" {
        keys.extend(table!("window" = window));
    }
    // ConWeave's switches always send ACKs first. Those of HPCC's simulator never do: its flag reaches only the NICs.
    let mut rate_control = table!("algorithm" = algorithm, "ack_priority" = is_conweave);
    if config.flag("ACK_HIGH_PRIO", is_conweave)? {
        config.lacks("ACK_HIGH_PRIO", "adapters send ACKs before data, but a pause holds ACKs too");
    }
    rate_control.insert(algorithm.into(), keys.into());
    let mut sections = table!("rate_control" = rate_control);
    if matches!(algorithm, "dcqcn" | "dctcp") {
        sections.extend(table!("ecn" = ecn(config, rates)?));
    }
    Ok(sections)
}

/// Returns the additive and the hyper increase, as far as the file gives them.
fn increases(config: &Config) -> Result<Table, Error> {
    let mut keys = Table::new();
    for (key, own) in [("RATE_AI", "increase"), ("RATE_HAI", "hyper_increase")] {
        keys.extend(config.rate(key)?.map(|rate| (own.into(), rate.to_string().into())));
    }
    Ok(keys)
}

fn dcqcn(config: &Config, is_conweave: bool) -> Result<Table, Error> {
    let mut keys = table!(
        "g" = config.number("EWMA_GAIN", 1.0 / 16.0)?,
        "alpha_timer" = config.time("ALPHA_RESUME_INTERVAL", 55.0, MICROSECOND)?.to_string(),
        "decrease_timer" = config.time("RATE_DECREASE_INTERVAL", 4.0, MICROSECOND)?.to_string(),
        "clamp_target" = config.flag("CLAMP_TARGET_RATE", false)?,
        "timer" = config.time("RP_TIMER", 300.0, MICROSECOND)?.to_string(),
        "fast_recovery" = config.whole("FAST_RECOVERY_TIMES", if is_conweave { 1 } else { 5 })?,
    );
    keys.extend(increases(config)?);
    Ok(keys)
}

fn hpcc(config: &Config, base_rtt: Time, window: &str) -> Result<Table, Error> {
    if window != "scaled" {
        config.lacks(
            if window == "none" { "HAS_WIN" } else { "VAR_WIN" },
            "HPCC has a window that follows its rate",
        );
    }
    config.carries_only("MULTI_RATE", [true, false], "HPCC keeps one rate for the whole path")?;
    config.carries_only(
        "SAMPLE_FEEDBACK",
        [false, false],
        "HPCC reads the telemetry of every ACK",
    )?;
    let mut keys = table!(
        "eta" = config.number("U_TARGET", 0.95)?,
        "max_stage" = config.whole("MI_THRESH", 5)?,
        "base" = base_rtt.to_string(),
        "fast_react" = config.flag("FAST_REACT", true)?,
    );
    keys.extend(
        config.rate("RATE_AI")?.map(|rate| ("increase".into(), window_step(rate, base_rtt).into())),
    );
    Ok(keys)
}

fn timely(config: &Config) -> Result<Table, Error> {
    let mut keys = table!("low" = "50us", "high" = "500us", "min_rtt" = "20us");
    keys.extend(increases(config)?);
    Ok(keys)
}

fn dctcp(config: &Config, base_rtt: Time) -> Result<Table, Error> {
    let increase = config.rate("DCTCP_RATE_AI")?.unwrap_or(Rate::bps(1_000_000_000));
    Ok(table!(
        "g" = config.number("EWMA_GAIN", 1.0 / 16.0)?,
        "increase" = window_step(increase, base_rtt)
    ))
}

/// Returns the bytes by which a window grows when its sender's rate grows by `rate`.
fn window_step(rate: Rate, base_rtt: Time) -> i64 {
    ((rate.as_bps() as f64 / 8.0 * base_rtt.as_secs()).round() as i64).max(1)
}

fn ecn(config: &Config, rates: &BTreeSet<Rate>) -> Result<Table, Error> {
    if !config.flag("ENABLE_QCN", true)? {
        return Ok(table!("marking" = false));
    }
    let [mins, maxes, probabilities] =
        ["KMIN_MAP", "KMAX_MAP", "PMAX_MAP"].map(|key| config.by_rate(key));
    let (mins, maxes, probabilities) = (mins?, maxes?, probabilities?);
    let size = |kilobytes: &f64| Bytes::new((kilobytes * 1e3) as u64).to_string();
    let mut by_rate = Vec::new();
    for rate in rates {
        match (mins.get(rate), maxes.get(rate), probabilities.get(rate)) {
            (Some(min), Some(max), Some(&probability)) => by_rate.push(table!(
                "rate" = rate.to_string(),
                "min" = size(min),
                "max" = size(max),
                "probability" = probability,
            )),
            _ => config.warn(format!(
                "KMIN_MAP, KMAX_MAP or PMAX_MAP lacks {rate}, so those ports get the default ECN thresholds"
            )),
        }
    }
    Ok(table!("by_rate" = by_rate))
}
