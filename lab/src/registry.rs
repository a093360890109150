//! The mechanisms that scenarios can choose by name.

use xorfabric_control::{BuildRouting, Routings};
use xorfabric_dataplane::congestion::CongestionControl;
use xorfabric_dataplane::{AdapterInfo, Mechanisms, PortInfo, QueuePolicy, Transport};
use xorfabric_proto::Invalid;
use xorfabric_proto::congestion::Path;
use xorfabric_proto::mechanism::{Catalog, Config, Description, Factory};

use crate::workload::{Workload, WorkloadInfo};

/// The mechanisms that scenarios can choose. The default has the built-in ones.
///
/// Each mechanism is added with a name and a function that builds it from its keys. That function may fill in defaults,
/// which results then show. It is also called while a scenario is checked, so an error that it returns points at the
/// key. Adding panics if the name is taken, or has characters other than letters, digits, `-` and `_`.
#[derive(Clone, Debug)]
pub struct Registry {
    pub(crate) routings: Routings,
    pub(crate) nodes: Mechanisms,
    pub(crate) workloads: Catalog<Factory<WorkloadInfo, Box<dyn Workload>>>,
    pub(crate) publishes_metrics: bool,
}

impl Default for Registry {
    fn default() -> Self {
        Self {
            routings: Routings::default(),
            nodes: Mechanisms::default(),
            workloads: Catalog::new("workload"),
            publishes_metrics: false,
        }
    }
}

impl Registry {
    /// Adds a transport, built for each adapter. A traffic chooses it by `transport = "NAME"`, and its keys are
    /// under `[transport.NAME]`.
    #[must_use]
    pub fn transport<C: Config, T: Transport + 'static>(
        mut self,
        name: &'static str,
        build: impl Fn(&mut C, &AdapterInfo) -> Result<T, Invalid> + Send + Sync + 'static,
    ) -> Self {
        self.nodes.add_transport(name, build);
        self
    }

    /// Adds a congestion control, built for each path. It is chosen by `rate_control.algorithm`, and its keys are
    /// under `[rate_control.NAME]`.
    #[must_use]
    pub fn congestion_control<C: Config, T: CongestionControl + Clone + 'static>(
        mut self,
        name: &'static str,
        build: impl Fn(&mut C, &Path) -> Result<T, Invalid> + Send + Sync + 'static,
    ) -> Self {
        self.nodes.add_congestion_control(name, build);
        self
    }

    /// Adds a queue policy, built for each router port. It is chosen by `queue.policy`, and its keys are under
    /// `[queue.NAME]`.
    #[must_use]
    pub fn queue_policy<C: Config, T: QueuePolicy + 'static>(
        mut self,
        name: &'static str,
        build: impl Fn(&mut C, &PortInfo) -> Result<T, Invalid> + Send + Sync + 'static,
    ) -> Self {
        self.nodes.add_queue_policy(name, build);
        self
    }

    /// Adds a routing algorithm, built for each set of faults. It is chosen by `routing.algorithm`, and its keys are
    /// under `[routing.NAME]`.
    #[must_use]
    pub fn routing<C: Config>(mut self, name: &'static str, build: BuildRouting<C>) -> Self {
        self.routings.register(name, build);
        self
    }

    /// Adds a workload, built for each traffic and run. A traffic chooses it by `workload = { kind = "NAME" }`, and
    /// its keys are beside `kind`.
    #[must_use]
    pub fn workload<C: Config, T: Workload + 'static>(
        mut self,
        name: &'static str,
        build: impl Fn(&mut C, &WorkloadInfo) -> Result<T, Invalid> + Send + Sync + 'static,
    ) -> Self {
        self.workloads.register(name, move |config, info| Ok(Box::new(build(config, info)?) as _));
        self
    }

    /// Publishes counters to the global recorder of the `metrics` crate: at the end of each run, and once a second for
    /// a router or a persistent fabric. Install the exporter of your choice first.
    #[must_use]
    pub fn publish_metrics(self) -> Self {
        Self { publishes_metrics: true, ..self }
    }

    /// Returns each section of a scenario in which mechanisms have their keys, with those mechanisms.
    pub(crate) fn sections(&self) -> Vec<(&'static str, Vec<Description>)> {
        let routing = (self.routings.0.section, self.routings.0.descriptions());
        self.nodes.sections().into_iter().chain([routing]).collect()
    }

    /// Returns the values that a traffic's `transport` may have.
    pub(crate) fn transport_names(&self) -> Vec<&'static str> {
        let [_, (_, registered), _] = self.nodes.sections();
        ["reliable", "tcp"]
            .into_iter()
            .chain(registered.iter().map(|transport| transport.name))
            .collect()
    }
}
