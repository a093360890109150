//! The registry of mechanisms that run in nodes. It builds the ones that a fabric's tables name.

use xorfabric_proto::congestion::{Path, Signal};
use xorfabric_proto::mechanism::{Catalog, Chosen, Config, Description, Factory, Keys};
use xorfabric_proto::planning::NodeMechanisms;
use xorfabric_proto::table::{Common, PortTable, RouterTable};
use xorfabric_proto::{HostId, Invalid, RouterId};

use super::adapter::Adapter;
use super::router::Router;
use super::switch::{PortInfo, QueuePolicy};
use super::transport::{AdapterInfo, AnyTransport, GoBackN, Transport, Uet};
use crate::congestion::{self, CongestionControl, Controller};

/// The congestion controls, transports and queue policies that a scenario can choose. The default has the built-ins.
#[derive(Clone, Debug)]
pub struct Mechanisms {
    congestion: Catalog<Factory<Path, Controller>>,
    transports: Catalog<Factory<AdapterInfo, AnyTransport>>,
    policies: Catalog<Factory<PortInfo, Box<dyn QueuePolicy>>>,
}

impl Default for Mechanisms {
    fn default() -> Self {
        let mut transports = Catalog::new("transport");
        transports.register("uet", |keys, adapter: &AdapterInfo| {
            Ok(AnyTransport::Uet(Box::new(Uet::new(keys, adapter)?)))
        });
        Self { congestion: congestion::built_in(), transports, policies: Catalog::new("queue") }
    }
}

impl Mechanisms {
    /// Adds the congestion control that `build` makes for each path.
    pub fn add_congestion_control<C: Config, T: CongestionControl + Clone + 'static>(
        &mut self,
        name: &'static str,
        build: impl Fn(&mut C, &Path) -> Result<T, Invalid> + Send + Sync + 'static,
    ) {
        self.congestion.register(name, move |config, path| {
            Ok(Controller::Custom(Box::new(build(config, path)?)))
        });
    }

    /// Adds the transport that `build` makes for each adapter.
    pub fn add_transport<C: Config, T: Transport + 'static>(
        &mut self,
        name: &'static str,
        build: impl Fn(&mut C, &AdapterInfo) -> Result<T, Invalid> + Send + Sync + 'static,
    ) {
        self.transports.register(name, move |config, adapter| {
            Ok(AnyTransport::Custom(Box::new(build(config, adapter)?)))
        });
    }

    /// Adds the queue policy that `build` makes for each router port.
    pub fn add_queue_policy<C: Config, T: QueuePolicy + 'static>(
        &mut self,
        name: &'static str,
        build: impl Fn(&mut C, &PortInfo) -> Result<T, Invalid> + Send + Sync + 'static,
    ) {
        self.policies.register(name, move |config, port| Ok(Box::new(build(config, port)?) as _));
    }

    /// Returns each section of a scenario in which mechanisms have their keys, with those mechanisms.
    pub fn sections(&self) -> [(&'static str, Vec<Description>); 3] {
        [
            (self.congestion.section, self.congestion.descriptions()),
            (self.transports.section, self.transports.descriptions()),
            (self.policies.section, self.policies.descriptions()),
        ]
    }

    pub(crate) fn router(
        &self,
        common: &Common,
        id: RouterId,
        table: &RouterTable,
    ) -> Result<Router, Invalid> {
        let mut router = Router::new(common, id, table);
        if let Some(Chosen { name, keys }) = &common.queue_policy {
            let build = |port| {
                self.policies.build(name, &mut keys.clone(), &PortInfo::new(common.seed, port))
            };
            router
                .switch
                .set_policies(common, table.ports.iter().map(build).collect::<Result<_, _>>()?);
        }
        Ok(router)
    }

    pub(crate) fn adapter(
        &self,
        common: &Common,
        host: HostId,
        port: &PortTable,
    ) -> Result<Adapter, Invalid> {
        let mut controllers = Vec::new();
        if let Some(table) = &common.rate_control {
            let Chosen { name, keys } = &table.algorithm;
            for path in table.paths_of(port) {
                controllers.push((path, self.congestion.build(name, &mut keys.clone(), &path)?));
            }
        }
        let info = AdapterInfo::new(common, host, port);
        let mut transports = vec![AnyTransport::GoBackN(GoBackN::new(info.clone()))];
        for Chosen { name, keys } in &common.transports {
            transports.push(self.transports.build(name, &mut keys.clone(), &info)?);
        }
        Ok(Adapter::new(common, host, port, controllers, transports))
    }
}

impl NodeMechanisms for Mechanisms {
    fn names(&self) -> [Vec<&'static str>; 2] {
        [self.congestion.names(), self.policies.names()]
    }

    fn congestion_control(
        &self,
        name: &str,
        keys: &mut Keys,
        path: &Path,
    ) -> Result<Signal, Invalid> {
        self.congestion.build(name, keys, path).map(|controller| controller.signal())
    }

    fn transport(
        &self,
        name: &str,
        keys: &mut Keys,
        common: &Common,
        host: HostId,
        port: &PortTable,
    ) -> Result<(), Invalid> {
        self.transports.build(name, keys, &AdapterInfo::new(common, host, port)).map(drop)
    }

    fn queue_policy(
        &self,
        name: &str,
        keys: &mut Keys,
        common: &Common,
        port: &PortTable,
    ) -> Result<(), Invalid> {
        self.policies.build(name, keys, &PortInfo::new(common.seed, port)).map(drop)
    }
}
