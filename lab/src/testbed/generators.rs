//! The daemon's side of its connections to the traffic generators.

use std::io;
use std::time::Instant;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xorfabric_dataplane::machine_time;
use xorfabric_deploy::Generator;
use xorfabric_proto::HostId;

use crate::Error;
use crate::scenario::Bundle;
use crate::traffic::HostReport;

/// A command from the daemon to a traffic generator. The response to each is a `Result` whose error is text.
#[derive(Serialize, Deserialize)]
pub(super) enum Command {
    Prepare(Bundle),
    /// Start the traffic at this time of the generator's clock.
    Start(u64),
    IsIdle,
    Finish,
}

/// The traffic generators of one run. Dropping this ends the run for them.
pub(crate) struct Generators(Vec<Generator>);

impl Generators {
    /// Tells `all` generators to open their sockets for the case in `bundle`, and waits until they have.
    pub(crate) fn prepare(all: Vec<Generator>, bundle: &Bundle) -> Result<Self, Error> {
        let mut generators = Self(all);
        generators.ask::<()>(|_| Command::Prepare(bundle.clone())).map(|_| generators)
    }

    fn ask<T: DeserializeOwned>(
        &mut self,
        command: impl Fn(&Generator) -> Command,
    ) -> Result<Vec<T>, Error> {
        // A failed send is ignored, since receiving the response then fails too.
        self.0.iter().for_each(|generator| drop(generator.sender.send(&command(generator))));
        let answer = |generator: &mut Generator| {
            let answer = generator
                .receiver
                .receive::<Result<T, String>>()
                .and_then(|own| own.map_err(io::Error::other));
            answer.map_err(|error| {
                Error::failed(format!("on the machine of {}: {error}", generator.hosts[0]))
            })
        };
        self.0.iter_mut().map(answer).collect()
    }

    pub(crate) fn clock_of(&self, host: HostId) -> String {
        let generator = self.0.iter().find(|generator| generator.hosts.contains(&host));
        generator.map(|generator| generator.clock.clone()).unwrap_or_default()
    }

    pub(crate) fn start(&mut self, at: Instant) -> Result<(), Error> {
        let at = machine_time(at).as_nanos();
        self.ask::<()>(|generator| Command::Start(at.saturating_add_signed(generator.lead)))
            .map(drop)
    }

    /// Returns whether no generator has anything more to send.
    pub(crate) fn are_idle(&mut self) -> Result<bool, Error> {
        Ok(self.ask(|_| Command::IsIdle)?.into_iter().all(|is_idle: bool| is_idle))
    }

    pub(crate) fn finish(mut self) -> Result<Vec<HostReport>, Error> {
        self.ask(|_| Command::Finish)
    }
}
