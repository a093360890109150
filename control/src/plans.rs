//! Plans for many runs, which share their routes, proofs and decoding paths if only their seeds differ.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use xorfabric_proto::Invalid;
use xorfabric_proto::planning::NodeMechanisms;
use xorfabric_proto::settings::Settings;

use crate::plan::{Draft, Plan};
use crate::routing::Routings;

/// The number of fabrics whose drafts are kept.
const KEPT: usize = 8;

/// A draft, once the first thread that needs it has made it.
type Shared = Arc<OnceLock<Result<Draft, Invalid>>>;

/// Makes plans, and remembers the latest. Every call must pass the same mechanisms.
#[derive(Default)]
pub struct Plans(Mutex<VecDeque<(Settings, Shared)>>);

impl Plans {
    /// Returns what [`Plan::new`] would.
    pub fn plan(
        &self,
        mut settings: Settings,
        routings: &Routings,
        nodes: &dyn NodeMechanisms,
    ) -> Result<Plan, Invalid> {
        let seed = std::mem::take(&mut settings.seed);
        let shared = self.entry(&settings);
        shared.get_or_init(|| Plan::draft(settings, routings, nodes)).clone()?.finish(seed, nodes)
    }

    fn entry(&self, settings: &Settings) -> Shared {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let known = kept.iter().position(|(known, _)| known == settings);
        let entry = known.and_then(|position| kept.remove(position));
        kept.push_front(entry.unwrap_or_else(|| (settings.clone(), Shared::default())));
        kept.truncate(KEPT);
        kept[0].1.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use xorfabric_proto::mechanism::NoKeys;

    use super::*;
    use crate::testing::settings;

    #[test]
    fn seeds_share_their_routes_and_get_the_plan_that_they_would_alone() {
        static BUILT: AtomicUsize = AtomicUsize::new(0);
        let mut routings = Routings::default();
        routings.register::<NoKeys>("counted", |_, graph| {
            BUILT.fetch_add(1, Ordering::Relaxed);
            Routings::default().build("ecmp", &mut Default::default(), graph)
        });
        let (plans, mut own) = (Plans::default(), settings("kind='fat-tree', k=4"));
        own.routing.algorithm = "counted".into();
        let nodes = xorfabric_dataplane::Mechanisms::default();
        let mut plan = |seed, threads| {
            (own.seed, own.threads) = (seed, threads);
            let before = BUILT.load(Ordering::Relaxed);
            let shared = plans.plan(own.clone(), &routings, &nodes).unwrap();
            let has_routed = BUILT.load(Ordering::Relaxed) > before;
            let alone = Plan::new(own.clone(), &routings, &nodes).unwrap();
            assert_eq!((&shared.tables, &*shared.settings), (&alone.tables, &*alone.settings));
            assert_eq!(shared.tables.common.seed, seed);
            has_routed
        };
        assert_eq!([plan(1, 1), plan(2, 1), plan(2, 2), plan(3, 1)], [true, false, true, false]);
    }
}
