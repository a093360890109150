//! Who sends to whom in a `[[traffic]]`.

use std::collections::BTreeMap;
use std::collections::BTreeSet;
use std::sync::Arc;

use xorfabric_control::{Pattern, Plan, find_hosts};
use xorfabric_proto::random::Rng;
use xorfabric_proto::{HostId, Invalid};

use super::traffic::Traffic;
use crate::map::Map;

/// The largest share by which a constant source's inter-packet gap differs from the mean.
const MOST_DRIFT: f64 = 0.05;

/// One host's part in a stream.
#[derive(Clone, Debug)]
pub(crate) struct Sender {
    pub(crate) host: HostId,
    /// The host whose adapter `host` is.
    pub(crate) owner: HostId,
    /// The destinations, sorted and shared among senders. If they include `host`, it is skipped.
    targets: Arc<[HostId]>,
    /// The largest share by which a gap between the sender's constant arrivals differs from the mean.
    pub(crate) drift: f64,
    /// The share of its host's rate that the sender has. It is below 1 if the host sends on several adapters.
    pub(crate) share: f64,
}

impl Sender {
    /// Returns a sender without targets.
    pub(crate) fn alone(host: HostId) -> Self {
        Self { host, owner: host, targets: [].into(), drift: 0.0, share: 1.0 }
    }

    /// Returns this sender in terms of adapters: one adapter of its host, and the nearest adapter of each target. A
    /// target that needs another of the host's adapters moves to a further sender, with its share of the rate.
    pub(super) fn on_adapters(&self, map: &mut Map, rng: &mut Rng) -> Vec<Self> {
        let usual = map.adapters_between([self.host, self.target(0)], rng)[0];
        let mut by_adapter = BTreeMap::<_, BTreeSet<_>>::new();
        for target in (0..self.target_count()).map(|index| self.target(index)) {
            let [from, to] = match map.serves(usual, target) {
                true => [usual, map.nearest_adapter(usual, target, rng)],
                false => map.adapters_between([self.host, target], rng),
            };
            by_adapter.entry(from).or_default().insert(to);
        }
        let part = |(host, targets): (_, BTreeSet<_>)| Self {
            host,
            owner: self.owner,
            share: targets.len() as f64 / self.target_count() as f64,
            targets: targets.into_iter().collect(),
            drift: self.drift,
        };
        by_adapter.into_iter().map(part).collect()
    }

    /// Sets the drift as high as it can be without the sender's own packets, at `wire_bps`, queueing for each other.
    pub(super) fn set_drift(&mut self, map: &mut Map, wire_bps: f64) {
        let links = map.paths([self.host, self.target(0)]).next().unwrap_or_default();
        // With several targets, only the sender's own link carries all of its packets.
        let shared = if self.target_count() > 1 { 1 } else { links.len() };
        let narrowest = links.iter().take(shared).map(|link| link.rate.as_bps()).min();
        let load = narrowest.map_or(0.0, |bps| wire_bps / bps as f64);
        self.drift = (1.0 - load).abs().min(MOST_DRIFT);
    }

    fn own_position(&self) -> Option<usize> {
        self.targets.binary_search(&self.host).ok()
    }

    pub(crate) fn target_count(&self) -> usize {
        self.targets.len() - usize::from(self.own_position().is_some())
    }

    /// Returns the target with this `index`, which must be below [`Self::target_count`].
    pub(crate) fn target(&self, index: usize) -> HostId {
        self.targets
            [index + usize::from(self.targets[index] >= self.host && self.own_position().is_some())]
    }
}

/// Draws the sources, in rising order, and the destination of one incast among `senders`, which have the same targets.
pub(crate) fn draw_incast(
    senders: &[Sender],
    fan_in: usize,
    rng: &mut Rng,
) -> (Vec<HostId>, HostId) {
    let targets = &senders[0].targets;
    let destination = targets[rng.below(targets.len() as u64) as usize];
    let mut sources: Vec<_> =
        senders.iter().map(|sender| sender.host).filter(|&host| host != destination).collect();
    for place in 0..fan_in {
        let drawn = place + rng.below((sources.len() - place) as u64) as usize;
        sources.swap(place, drawn);
    }
    sources.truncate(fan_in);
    sources.sort_unstable();
    (sources, destination)
}

impl Traffic {
    /// Returns whether the traffic is a series of incasts, each of which draws its hosts anew.
    pub(super) fn repeats_incasts(&self) -> bool {
        self.fan_in.is_some()
            && self.flows.is_some()
            && (self.rate.is_some() || self.load.is_some())
    }
    /// Returns the traffic's senders in a fabric of `count` hosts. `prefix` is the traffic's key, for errors.
    pub(super) fn senders(
        &self,
        prefix: &str,
        plan: &Plan,
        count: usize,
    ) -> Result<Vec<Sender>, Invalid> {
        let all_to = |from: &[HostId], targets: Arc<[HostId]>| -> Vec<_> {
            from.iter()
                .map(|&host| Sender {
                    host,
                    owner: host,
                    targets: targets.clone(),
                    drift: 0.0,
                    share: 1.0,
                })
                .collect()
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
            (from, to, Some(Pattern::Incast)) => {
                let hosts = |key: &str, names: &Option<Vec<String>>| match names {
                    Some(names) => hosts(&format!("{prefix}.{key}"), names, count),
                    None => Ok((0..count)
                        .map(HostId::new)
                        .filter(|&host| plan.is_on_living_router(host))
                        .collect()),
                };
                let (from, to) = (hosts("from", from)?, hosts("to", to)?);
                let candidates = all_to(&from, to.iter().copied().collect());
                let most = from
                    .len()
                    .saturating_sub(to.iter().any(|host| from.binary_search(host).is_ok()).into());
                if most == 0 {
                    let remedy = "give `from` a host that is no destination, or several hosts";
                    return Err(Invalid::new(
                        format!("{prefix}.from"),
                        "no host is left to send",
                        remedy,
                    ));
                }
                let Some(fan_in) = self.fan_in.filter(|fan_in| (1..=most).contains(fan_in)) else {
                    let cause =
                        self.fan_in.map_or("nothing says how many hosts send".into(), |count| {
                            format!("it cannot be {count}")
                        });
                    let remedy = format!(
                        "give a `fan_in` from 1 to {most}, the hosts that can send to any one destination"
                    );
                    let key = if self.fan_in.is_some() { "fan_in" } else { "pattern" };
                    return Err(Invalid::new(format!("{prefix}.{key}"), cause, remedy));
                };
                if self.repeats_incasts() {
                    candidates
                } else {
                    let (sources, destination) = draw_incast(
                        &candidates,
                        fan_in,
                        &mut Rng::new(plan.settings.seed, &self.name, u64::MAX),
                    );
                    all_to(&sources, [destination].into())
                }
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

/// Returns the hosts that these `names` and ranges stand for, sorted.
pub(super) fn hosts(key: &str, names: &[String], count: usize) -> Result<Vec<HostId>, Invalid> {
    let mut hosts = hosts_in_order(key, names, count)?;
    hosts.sort_unstable();
    Ok(hosts)
}

/// Returns the hosts that these `names` and ranges stand for, in the order in which they are written.
pub(super) fn hosts_in_order(
    key: &str,
    names: &[String],
    count: usize,
) -> Result<Vec<HostId>, Invalid> {
    let (mut hosts, mut known) = (Vec::new(), BTreeSet::new());
    for (index, name) in names.iter().enumerate() {
        let key = if names.len() > 1 { format!("{key}[{index}]") } else { key.into() };
        if name.contains([',', '.']) {
            let remedy = "write a range as \"h1-h8\", and several as [\"h1\", \"h4-h8\"]";
            return Err(Invalid::new(
                key,
                format!("`{name}` is neither a host nor a range"),
                remedy,
            ));
        }
        let named = find_hosts(&key, name, count)?;
        hosts.extend(&named);
        if let Some(host) = named.into_iter().find(|&host| !known.insert(host)) {
            return Err(Invalid::new(
                key,
                format!("{host} is listed twice"),
                "list each host once",
            ));
        }
    }
    match hosts.is_empty() {
        true => Err(Invalid::new(key, "the list is empty", "name at least one host")),
        false => Ok(hosts),
    }
}
