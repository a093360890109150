//! The leaf-spine topology: two levels, with every leaf joined to every spine. Leaves are numbered first.

use xorfabric_proto::Invalid;

use super::{MAX_PORTS, Settings, Shape, at_least_one, within_limit};

pub(super) fn shape(settings: &mut Settings) -> Result<Shape, Invalid> {
    let leaves = at_least_one("leaves", settings.leaves)?;
    let spines = at_least_one("spines", settings.spines)?;
    within_limit("leaves", leaves, MAX_PORTS, "ports on a spine")?;
    within_limit("spines", spines, MAX_PORTS - 1, "uplinks on a leaf")?;
    let mut shape = Shape::with_hosts(settings, "leaves", (leaves + spines, leaves), 1)?;
    for leaf in 0..leaves {
        (0..spines).for_each(|spine| shape.join(leaf, leaves + spine));
    }
    shape.hosts_per_pod = Some(shape.hosts / leaves);
    Ok(shape)
}
