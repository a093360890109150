//! `[[traffic]]`: as it is written, and as the streams of packets that it stands for.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::de::{self, Deserializer};
use serde::{Deserialize, Serialize};
use xorfabric_control::{Pattern, Plan, find_node};
use xorfabric_proto::{Bytes, HostId, Invalid, Lane, Rate, Time};

use super::Scenario;
use crate::traffic::probe;

const USUAL_SIZE: u64 = 1500;
/// A source may offer more than its link takes, but this much more is a slip, such as 80 for 80%.
const HIGHEST_LOAD: f64 = 10.0;

/// One `[[traffic]]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub(crate) struct Traffic {
    pub(crate) name: String,
    #[serde(default)]
    class: u8,
    #[serde(default)]
    start: Time,
    stop: Option<Time>,
    #[serde(default, deserialize_with = "one_or_more", skip_serializing_if = "Option::is_none")]
    from: Option<Vec<String>>,
    #[serde(default, deserialize_with = "one_or_more", skip_serializing_if = "Option::is_none")]
    to: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pattern: Option<Pattern>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rate: Option<Rate>,
    #[serde(skip_serializing_if = "Option::is_none")]
    load: Option<f64>,
    #[serde(serialize_with = "size_as_number")]
    size: Option<Bytes>,
    #[serde(default)]
    arrivals: Arrivals,
    #[serde(skip_serializing_if = "Option::is_none")]
    burst: Option<Burst>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Arrivals {
    #[default]
    Constant,
    Poisson,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { on = \"5ms\", off = \"20ms\" }")]
pub(crate) struct Burst {
    pub(crate) on: Time,
    pub(crate) off: Time,
}

fn one_or_more<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Vec<String>>, D::Error> {
    let value = toml::Value::deserialize(deserializer)?;
    let items = value.as_array().map_or(std::slice::from_ref(&value), |items| items);
    let names: Option<_> = items.iter().map(|item| item.as_str().map(String::from)).collect();
    let refusal =
        || format!("`{value}` names no hosts, expected a host such as \"h0\", or a list of them");
    names.map(Some).ok_or_else(|| de::Error::custom(refusal()))
}

fn size_as_number<S: serde::Serializer>(
    size: &Option<Bytes>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    size.map(Bytes::get).serialize(serializer)
}

/// A traffic that has passed its checks.
#[derive(Clone, Debug)]
pub(crate) struct Stream {
    pub(crate) name: String,
    pub(crate) class: u8,
    /// IP bytes of each packet.
    pub(crate) size: usize,
    /// IP bits per second of each sender, while it is on.
    pub(crate) bps: f64,
    pub(crate) arrivals: Arrivals,
    pub(crate) burst: Option<Burst>,
    pub(crate) start: Time,
    /// No later than the scenario's duration.
    pub(crate) stop: Time,
    pub(crate) senders: Vec<Sender>,
}

/// One host's part in a stream.
#[derive(Clone, Debug)]
pub(crate) struct Sender {
    pub(crate) host: HostId,
    /// Sorted, and shared among senders. It may hold `host`, which is then passed over.
    targets: Arc<[HostId]>,
}

impl Sender {
    fn own_position(&self) -> Option<usize> {
        self.targets.binary_search(&self.host).ok()
    }

    pub(crate) fn target_count(&self) -> usize {
        self.targets.len() - usize::from(self.own_position().is_some())
    }

    /// The target with this `index`, below [`Self::target_count`].
    pub(crate) fn target(&self, index: usize) -> HostId {
        self.targets
            [index + usize::from(self.targets[index] >= self.host && self.own_position().is_some())]
    }
}

/// The default classes: 0, and those that the traffic names.
pub(super) fn classes(traffic: &[Traffic]) -> Result<Vec<u8>, Invalid> {
    match traffic.iter().position(|entry| usize::from(entry.class) >= Lane::COUNT) {
        Some(index) => {
            let cause = format!("there is no class {}", traffic[index].class);
            Err(Invalid::new(format!("traffic[{index}].class"), cause, "give 0 to 7"))
        }
        None => Ok(traffic
            .iter()
            .map(|entry| entry.class)
            .chain([0])
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()),
    }
}

/// Checks the scenario's traffic, and fills in its defaults.
pub(super) fn resolve(
    scenario: &mut Scenario,
    plan: &Plan,
    warnings: &mut Vec<String>,
) -> Result<Vec<Stream>, Invalid> {
    if scenario.traffic.len() > probe::MAX_STREAMS {
        let cause = format!("there are more than the limit of {} entries", probe::MAX_STREAMS);
        return Err(Invalid::new("traffic", cause, "list several hosts in one entry's `from`"));
    }
    let mut names = BTreeSet::new();
    let narrowest = plan.tables.nodes().flat_map(|(_, ports)| ports).map(|p| p.link.mtu).min();
    let resolve_one = |(index, traffic): (usize, &mut Traffic)| {
        let prefix = format!("traffic[{index}]");
        let name = &traffic.name;
        let is_printable = !name.trim().is_empty() && !name.contains(char::is_control);
        if !is_printable || !names.insert(name.clone()) {
            let cause = format!(
                "{name:?} is {}",
                if is_printable { "taken" } else { "empty or unprintable" }
            );
            return Err(Invalid::new(
                format!("{prefix}.name"),
                cause,
                "give each traffic a name of its own",
            ));
        }
        let stream = traffic.stream(&prefix, scenario.duration, plan)?;
        if stream.senders.is_empty() {
            warnings.push(format!(
                "traffic `{}` sends nothing: no host has a living partner but itself",
                stream.name
            ));
        } else if stream.start >= stream.stop {
            warnings.push(format!(
                "traffic `{}` sends nothing: it starts after the duration",
                stream.name
            ));
        } else if stream.bps * (stream.stop - stream.start).as_secs() < stream.size as f64 * 8.0 {
            let rate = Rate::bps(stream.bps as u64);
            warnings.push(format!(
                "traffic `{}` may send nothing: {rate} per second is too slow for one packet",
                stream.name
            ));
        }
        if let Some(mtu) = narrowest.filter(|&mtu| mtu < stream.size) {
            let name = &stream.name;
            warnings.push(format!(
                "traffic `{name}` has DF set, so a link with an MTU of {mtu} drops it"
            ));
        }
        Ok(stream)
    };
    scenario.traffic.iter_mut().enumerate().map(resolve_one).collect()
}

impl Traffic {
    fn stream(&mut self, prefix: &str, duration: Time, plan: &Plan) -> Result<Stream, Invalid> {
        let refuse = |key: &str, cause: String, remedy: String| {
            Err(Invalid::new(format!("{prefix}.{key}"), cause, remedy))
        };
        let mtu = plan.settings.topology.mtu.get();
        let size = self.size.get_or_insert(Bytes::new(USUAL_SIZE.min(mtu))).get();
        if !(probe::MIN_SIZE as u64..=mtu).contains(&size) {
            let remedy =
                format!("give {} to {mtu} IP bytes, or change `topology.mtu`", probe::MIN_SIZE);
            return refuse("size", format!("a packet cannot have {size} bytes"), remedy);
        } else if let Some(stop) = self.stop.filter(|&stop| stop <= self.start) {
            return refuse(
                "stop",
                format!("{stop} is not after the start, {}", self.start),
                "stop later".into(),
            );
        } else if self.burst.is_some_and(|burst| burst.on == Time::ZERO) {
            return refuse(
                "burst.on",
                "it cannot be 0".into(),
                "give a time such as \"5ms\"".into(),
            );
        }
        Ok(Stream {
            name: self.name.clone(),
            class: self.class,
            size: size as usize,
            bps: self.bps(prefix, plan)?,
            arrivals: self.arrivals,
            burst: self.burst,
            start: self.start,
            stop: (*self.stop.get_or_insert(duration.max(self.start + Time::nanos(1))))
                .min(duration),
            senders: self.senders(prefix, plan)?,
        })
    }

    fn bps(&self, prefix: &str, plan: &Plan) -> Result<f64, Invalid> {
        let host_rate = plan.settings.topology.host_rate.filter(|&rate| rate != Rate::UNLIMITED);
        let (key, cause, remedy) = match (self.rate, self.load, host_rate) {
            (Some(Rate::UNLIMITED), None, _) => {
                ("rate", "open-loop traffic needs a finite rate", "give one such as \"1Gbit\"")
            }
            (Some(rate), None, _) => return Ok(rate.as_bps() as f64),
            (None, Some(load), Some(rate)) if load > 0.0 && load <= HIGHEST_LOAD => {
                return Ok(load * rate.as_bps() as f64);
            }
            (None, Some(_), Some(_)) => (
                "load",
                "a load is above 0 and at most 10",
                "give a share of `host_rate`: 0.8 is 80%",
            ),
            (None, Some(_), None) => {
                ("load", "an unlimited `host_rate` has no shares", "give a `rate` instead")
            }
            (Some(_), Some(_), _) => {
                ("load", "`rate` and `load` both say how much to send", "keep one of them")
            }
            (None, None, _) => {
                ("rate", "nothing says how much to send", "add a `rate` or a `load`")
            }
        };
        Err(Invalid::new(format!("{prefix}.{key}"), cause, remedy))
    }

    fn senders(&self, prefix: &str, plan: &Plan) -> Result<Vec<Sender>, Invalid> {
        let count = plan.tables.adapters.len();
        let all_to = |from: &[HostId], targets: Arc<[HostId]>| -> Vec<_> {
            from.iter().map(|&host| Sender { host, targets: targets.clone() }).collect()
        };
        let refuse = |key: &str, cause: &str| {
            Invalid::new(
                format!("{prefix}.{key}"),
                cause,
                "give `from` and `to`, or else a `pattern`",
            )
        };
        let mut senders = match (&self.from, &self.to, self.pattern) {
            (Some(from), Some(to), None) => {
                let from = hosts(&format!("{prefix}.from"), from, count)?;
                all_to(&from, hosts(&format!("{prefix}.to"), to, count)?.into())
            }
            (None, None, Some(pattern)) => {
                let is_alive = |host: &HostId| plan.is_on_living_router(*host);
                let all = (0..count).map(HostId::new);
                match plan.partners(pattern, &self.name) {
                    Ok(None) => {
                        let living: Vec<_> = all.filter(is_alive).collect();
                        all_to(&living, living.clone().into())
                    }
                    Ok(Some(partners)) => all
                        .zip(partners)
                        .filter(|(from, to)| is_alive(from) && is_alive(to))
                        .flat_map(|(from, to)| all_to(&[from], [to].into()))
                        .collect(),
                    Err(need) => {
                        let cause = format!("this pattern needs {need}");
                        return Err(Invalid::new(
                            format!("{prefix}.pattern"),
                            cause,
                            "choose another, such as `uniform`",
                        ));
                    }
                }
            }
            (_, _, Some(_)) => {
                return Err(refuse("pattern", "a pattern says itself who sends to whom"));
            }
            (None, _, None) => return Err(refuse("from", "nothing says who sends")),
            (_, None, None) => return Err(refuse("to", "nothing says who receives")),
        };
        senders.retain(|sender| sender.target_count() > 0);
        Ok(senders)
    }
}

/// The hosts with these `names`, sorted.
fn hosts(key: &str, names: &[String], count: usize) -> Result<Vec<HostId>, Invalid> {
    let mut hosts = BTreeSet::new();
    for (index, name) in names.iter().enumerate() {
        let key = if names.len() > 1 { format!("{key}[{index}]") } else { key.into() };
        if name.contains(['-', ',', '.', ' ']) {
            let remedy = "name each host in a list, as in [\"h1\", \"h2\"]";
            return Err(Invalid::new(key, format!("`{name}` is not one host"), remedy));
        }
        if !hosts.insert(HostId::new(find_node(&key, name, count, 0)?.position(0))) {
            return Err(Invalid::new(
                key,
                format!("{name} is listed twice"),
                "list each host once",
            ));
        }
    }
    match hosts.is_empty() {
        true => Err(Invalid::new(key, "the list is empty", "name at least one host")),
        false => Ok(hosts.into_iter().collect()),
    }
}
