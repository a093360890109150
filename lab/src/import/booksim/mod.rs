//! The topologies of BookSim 2's configurations. A default here is BookSim's own.

mod config;

use xorfabric_proto::settings::{Link, Topology};

pub(crate) use self::config::Config;
use super::topology::{Described, Listing, Node};
use crate::Error;

const READ: &str =
    "give mesh, torus, cmesh, flatfly, fattree, dragonflynew, anynet, or fly with n = 1";
/// The most links that are built. A plan has tighter limits.
const MOST_LINKS: u64 = 1 << 20;
const MOST_DIMENSIONS: u32 = 32;

/// Returns the topology of `config`, whose links have the rates and delays of the scenario.
pub(crate) fn topology(config: &Config) -> Result<Described, Error> {
    let name = config.word("topology", "torus").to_lowercase();
    let of_kind = |kind: &str, keys: Topology| {
        Ok(Described::Kind(Box::new(Topology { kind: kind.into(), ..keys })))
    };
    let none = Topology::default();
    if name == "anynet" {
        let remedy = "name its `network_file` in place of it, or use `xorfabric import`";
        return Err(config.refuse(
            "topology",
            "this configuration of BookSim has its links in another file",
            remedy,
        ));
    }
    let (k, n) = (config.whole("k", 8, 1)? as usize, config.whole("n", 2, 1)?);
    if n > MOST_DIMENSIONS {
        return Err(config.refuse(
            "n",
            format!("{n} dimensions are too many"),
            format!("give at most {MOST_DIMENSIONS}"),
        ));
    }
    let dims = Some(vec![k; n as usize]);
    let concentration = || config.whole("c", 1, 1);
    match (&name[..], n) {
        ("mesh" | "torus", _) => of_kind(&name, Topology { dims, ..none }),
        ("cmesh", _) => of_kind(
            "mesh",
            Topology { dims, hosts_per_router: Some(concentration()? as usize), ..none },
        ),
        ("fly" | "fattree", 1) => {
            of_kind("mesh", Topology { dims: Some(vec![1]), hosts_per_router: Some(k), ..none })
        }
        ("fattree", 2) => of_kind(
            "leaf-spine",
            Topology { leaves: Some(k), spines: Some(k), hosts_per_router: Some(k), ..none },
        ),
        ("dragonflynew", 1) => of_kind(
            "dragonfly",
            Topology { routers_per_group: Some(2 * k), global_links: Some(k), ..none },
        ),
        ("fattree", _) => listed(config, [k as u64, n.into(), k as u64], fat_tree),
        ("flatfly", _) => {
            listed(config, [k as u64, n.into(), concentration()?.into()], flattened_butterfly)
        }
        _ => Err(config.refuse(
            "topology",
            format!("BookSim's topology `{name}` with n = {n} is not read"),
            READ,
        )),
    }
}

/// Adds the links between the routers of a topology with this `k` and `n`. Returns how many routers have hosts.
type Wiring = fn(u64, u32, &mut dyn FnMut(u64, u64)) -> u64;

/// Lists the links that `wire` makes, and puts so many `hosts` on each of its first routers.
fn listed(config: &Config, [k, n, hosts]: [u64; 3], wire: Wiring) -> Result<Described, Error> {
    if k.saturating_pow(n as u32).saturating_mul(n * k + hosts) > MOST_LINKS {
        return Err(config.refuse(
            "k",
            "this topology is too large",
            "choose a smaller `k` or `n`",
        ));
    }
    let mut between = Vec::new();
    let edges = wire(k, n as u32, &mut |a, b| between.push([a, b].map(Node::router)));
    let to_hosts = (0..edges * hosts).map(|host| [Node::host(host), Node::router(host / hosts)]);
    let mut links = Listing::default();
    to_hosts.chain(between).for_each(|ends| links.add(ends, Link::default()));
    let first = config.text.rows().next();
    let first = first.ok_or_else(|| config.text.lacks("settings", "write them as in `k = 8;`"))?;
    links.finish(&first).map(Described::Links)
}

/// Returns `number` with its digit at `place`, in base `k`, replaced by `digit`.
fn with_digit(number: u64, k: u64, place: u32, digit: u64) -> u64 {
    let weight = k.pow(place);
    number - number / weight % k * weight + digit * weight
}

/// Wires a k-ary n-tree, level by level from the hosts up. Neighbours differ in one digit of their position.
fn fat_tree(k: u64, n: u32, join: &mut dyn FnMut(u64, u64)) -> u64 {
    let width = k.pow(n - 1);
    for level in 0..n - 1 {
        let first = u64::from(level) * width;
        for position in 0..width {
            (0..k).for_each(|digit| {
                join(first + position, first + width + with_digit(position, k, level, digit))
            });
        }
    }
    width
}

/// Wires a flattened butterfly, in which all routers that differ in one coordinate are neighbours.
fn flattened_butterfly(k: u64, n: u32, join: &mut dyn FnMut(u64, u64)) -> u64 {
    for dimension in 0..n {
        for router in 0..k.pow(n) {
            let others = (0..k).map(|digit| with_digit(router, k, dimension, digit));
            others.filter(|&other| other > router).for_each(|other| join(router, other));
        }
    }
    k.pow(n)
}
