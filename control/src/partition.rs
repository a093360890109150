//! Splitting a fabric's routers evenly among threads, so that few links cross between them.
//!
//! The routers are bisected recursively, and each cut is improved by the method of Fiduccia and Mattheyses.

use xorfabric_proto::table::RouterTable;

/// The number of initial cuts that are grown from different routers, besides the cut that follows their numbers.
const STARTS: usize = 8;

/// Sets each router's thread. There must be no more `threads` than routers.
pub(crate) fn assign_threads(routers: &mut [RouterTable], threads: usize) {
    split(routers, (0..routers.len()).collect(), 0..threads);
}

fn split(routers: &mut [RouterTable], members: Vec<usize>, threads: std::ops::Range<usize>) {
    if threads.len() <= 1 {
        return members.iter().for_each(|&router| routers[router].thread = threads.start);
    }
    let neighbors = |&router: &usize| {
        let peers = routers[router].ports.iter().filter_map(|port| port.peer.router());
        peers.filter_map(|peer| members.binary_search(&peer.index()).ok()).collect()
    };
    let graph: Vec<Vec<usize>> = members.iter().map(neighbors).collect();
    let middle = threads.start + threads.len() / 2;
    let sides = bisect(&graph, members.len() * (threads.len() / 2) / threads.len());
    let side = |wanted| members.iter().zip(&sides).filter(move |m| *m.1 == wanted).map(|m| *m.0);
    split(routers, side(true).collect(), threads.start..middle);
    split(routers, side(false).collect(), middle..threads.end);
}

/// Returns, for each node, whether it is among the `size` nodes that are split off.
fn bisect(graph: &[Vec<usize>], size: usize) -> Vec<bool> {
    let nodes = 0..graph.len();
    let alone = |start| nodes.clone().map(|node| node == start).collect::<Vec<_>>();
    let grown = nodes.clone().step_by(graph.len().div_ceil(STARTS)).map(alone);
    let starts = [nodes.clone().map(|node| node < size).collect()].into_iter().chain(grown);
    let improved = starts.map(|sides| {
        let mut best = (isize::MAX, sides);
        while let next = pass(graph, best.1.clone(), size)
            && next.0 < best.0
        {
            best = next;
        }
        best
    });
    improved.min_by_key(|cut| cut.0).unwrap_or_default().1
}

/// Moves every node at most once, always the node with the highest gain on the side that has too many. Returns the
/// smallest cut of the right `size` that the pass met: its number of links, and each node's side.
fn pass(graph: &[Vec<usize>], mut sides: Vec<bool>, size: usize) -> (isize, Vec<bool>) {
    let crossing = |sides: &[bool], node: usize| {
        graph[node].iter().filter(|&&other| sides[other] != sides[node]).count() as isize
    };
    let gain = |sides: &[bool], node| 2 * crossing(sides, node) - graph[node].len() as isize;
    let nodes = 0..graph.len();
    let mut cut = nodes.clone().map(|node| crossing(&sides, node)).sum::<isize>() / 2;
    let mut gains: Vec<_> = nodes.clone().map(|node| Some(gain(&sides, node))).collect();
    let (mut count, mut best) =
        (sides.iter().filter(|&&side| side).count(), (isize::MAX, Vec::new()));
    loop {
        if count == size && cut < best.0 {
            best = (cut, sides.clone());
        }
        let movable = nodes.clone().filter(|&node| sides[node] == (count >= size));
        let Some((gained, node)) = movable.filter_map(|node| Some((gains[node]?, node))).max()
        else {
            return best;
        };
        (cut, gains[node], sides[node]) = (cut - gained, None, !sides[node]);
        count = if sides[node] { count + 1 } else { count - 1 };
        graph[node]
            .iter()
            .for_each(|&other| gains[other] = gains[other].map(|_| gain(&sides, other)));
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::settings;

    #[test]
    fn shares_are_even_and_as_few_links_cross_as_can() {
        for (topology, threads, fewest) in [
            ("kind='torus', dims=[8,8]", 2, 16),
            ("kind='torus', dims=[12,4]", 2, 8),
            ("kind='mesh', dims=[6,6]", 4, 12),
            ("kind='mesh', dims=[9]", 3, 2),
            ("kind='fat-tree', k=4", 2, 8),
            ("kind='fat-tree', k=8", 2, 64),
            ("kind='mesh', dims=[2,2]", 4, 4),
        ] {
            let mut settings = settings(topology);
            settings.threads = threads;
            let tables = crate::testing::plan_of(settings).unwrap().tables;
            let share = |thread| tables.routers.iter().filter(|r| r.thread == thread).count();
            assert!((0..threads).all(|thread| share(thread) == tables.routers.len() / threads));
            let ends =
                tables.nodes().flat_map(|(node, ports)| ports.iter().map(move |p| [node, p.peer]));
            let crossing = ends.filter(|&[a, b]| tables.thread_of(a) < tables.thread_of(b));
            assert_eq!(crossing.count(), fewest, "{topology}");
        }
    }
}
