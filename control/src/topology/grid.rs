//! Tori and meshes of any number of dimensions.

use xorfabric_proto::{Invalid, RouterId};

use super::{Settings, Shape};

const MAX_DIMENSIONS: usize = 32;

/// The coordinates of routers. Router `x + dims[0]*y + …` is at (x, y, …).
#[derive(Clone, Debug)]
pub(crate) struct Grid {
    pub(crate) dims: Vec<usize>,
    pub(crate) wraps: bool,
}

impl Grid {
    /// Returns the coordinates of `router`.
    pub(crate) fn coordinates(&self, router: RouterId) -> impl Iterator<Item = usize> {
        self.dims.iter().scan(router.index(), |rest, size| {
            let coordinate = *rest % size;
            *rest /= size;
            Some(coordinate)
        })
    }

    /// Returns the router at these coordinates.
    pub(crate) fn router_at(&self, coordinates: &[usize]) -> RouterId {
        let outermost_first = coordinates.iter().zip(&self.dims).rev();
        RouterId::new(outermost_first.fold(0, |index, (at, size)| index * size + at))
    }

    /// Returns whether `dimension` closes into a ring. A dimension of size 2 does not: it has a single link.
    pub(crate) fn is_ring(&self, dimension: usize) -> bool {
        self.wraps && self.dims[dimension] > 2
    }

    /// Returns the next router along `dimension`, upward or downward, if there is one.
    pub(crate) fn step(&self, from: RouterId, dimension: usize, up: bool) -> Option<RouterId> {
        let mut coordinates: Vec<_> = self.coordinates(from).collect();
        let (at, size) = (coordinates[dimension], self.dims[dimension]);
        let at_edge = at == if up { size - 1 } else { 0 };
        coordinates[dimension] = (at + if up { 1 } else { size - 1 }) % size;
        (!at_edge || self.is_ring(dimension)).then(|| self.router_at(&coordinates))
    }
}

pub(super) fn torus(settings: &mut Settings) -> Result<Shape, Invalid> {
    shape(settings, true)
}

pub(super) fn mesh(settings: &mut Settings) -> Result<Shape, Invalid> {
    shape(settings, false)
}

fn shape(settings: &mut Settings, wraps: bool) -> Result<Shape, Invalid> {
    let dims = settings.dims.clone().unwrap_or_default();
    if !(1..=MAX_DIMENSIONS).contains(&dims.len()) || dims.contains(&0) {
        let cause =
            format!("a {} needs 1 to {MAX_DIMENSIONS} dimensions, none of them 0", settings.kind);
        return Err(Invalid::new("topology.dims", cause, "write, for example, `dims = [5, 5]`"));
    }
    let routers = dims.iter().fold(1, |count: usize, &size| count.saturating_mul(size));
    let mut shape = Shape::with_hosts(settings, "dims", (routers, routers), 1)?;
    let grid = Grid { dims, wraps };
    for dimension in 0..grid.dims.len() {
        for router in 0..routers {
            if let Some(next) = grid.step(RouterId::new(router), dimension, true) {
                shape.join(router, next.index());
            }
        }
    }
    shape.grid = Some(grid);
    Ok(shape)
}
