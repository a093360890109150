//! The folder that records a persistent fabric. It is all that `down` needs.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xorfabric_control::find_node;
use xorfabric_deploy::Process;
use xorfabric_deploy::named::Name;
use xorfabric_deploy::rpc::http;
use xorfabric_proto::NodeId;

use crate::api::LinkChange;
use crate::scenario::Scenario;
use crate::{Case, Error, Registry, Source};

const ROOT: &str = "/run/xorfabric";
const LONGEST_NAME: usize = 48;
const TIMEOUT: Duration = Duration::from_secs(10);

/// What `up` has created. Each item is recorded before, or as soon as, it exists.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Manifest {
    /// The namespace of each node, routers first.
    pub(super) namespaces: Vec<Name>,
    pub(super) control: Option<Process>,
    pub(super) engine: Option<Process>,
}

impl Manifest {
    /// Returns the namespace of the node called `name`.
    pub(super) fn find(&self, name: &str) -> Result<&Name, Error> {
        let routers = self.namespaces.iter().filter(|name| name.node().router().is_some()).count();
        let hosts = self.namespaces.len() - routers;
        if hosts == 0 {
            return Err(Error::failed("the fabric has no namespaces yet"));
        }
        let node: NodeId =
            find_node("", name, hosts, routers).map_err(|e| Error::bad_input(e.cause, e.remedy))?;
        Ok(&self.namespaces[node.position(routers)])
    }
}

pub(super) struct State {
    pub(super) name: String,
    folder: PathBuf,
}

impl State {
    fn at(name: &str) -> Result<Self, Error> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if !name.starts_with(|c: char| c.is_ascii_alphanumeric())
            || !name.chars().all(allowed)
            || name.len() > LONGEST_NAME
        {
            let remedy = format!(
                "use up to {LONGEST_NAME} letters, digits, `-`, `_` and `.`, starting with a letter or digit"
            );
            return Err(Error::bad_input(format!("{name:?} cannot name a fabric"), remedy));
        } else if !xorfabric_deploy::has_privilege() {
            let remedy = "run this with `sudo`; `run` and `demo` work without it";
            return Err(Error::failed(
                "a fabric that stays up needs root, for its named namespaces",
            )
            .remedy(remedy));
        }
        Ok(Self { name: name.into(), folder: Path::new(ROOT).join(name) })
    }

    /// Claims `name` for a new fabric. If two processes try at once, one fails.
    pub(super) fn claim(name: &str) -> Result<Self, Error> {
        let state = Self::at(name)?;
        match fs::create_dir_all(ROOT)
            .and_then(|()| DirBuilder::new().mode(0o700).create(&state.folder))
        {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                let remedy = format!("choose another name, or run `xorfabric down {name}` first");
                Err(Error::failed(format!("a fabric called {name} exists")).remedy(remedy))
            }
            made => made.map(|()| state).map_err(Error::during(format!("make a folder in {ROOT}"))),
        }
    }

    /// Returns the state of the existing fabric called `name`.
    pub(super) fn open(name: &str) -> Result<Self, Error> {
        Some(Self::at(name)?).filter(|state| state.folder.is_dir()).ok_or_else(|| {
            Error::failed(format!("no fabric called {name} is up"))
                .remedy("`xorfabric status` lists those that are")
        })
    }

    /// Returns the names of all persistent fabrics, sorted.
    pub(super) fn names() -> Vec<String> {
        let entries = fs::read_dir(ROOT).into_iter().flatten().flatten();
        let mut names: Vec<_> =
            entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort();
        names
    }

    /// Locks the fabric's folder until the result is dropped, so that `up`, `link` and `down` exclude each other.
    pub(super) fn lock(&self) -> io::Result<File> {
        let folder = File::open(&self.folder)?;
        folder.lock().map(|()| folder)
    }

    /// Returns the path of the fabric's scenario, in which every setting is resolved.
    pub(super) fn scenario(&self) -> PathBuf {
        self.folder.join("scenario.toml")
    }

    pub(super) fn record_scenario(&self, scenario: &Scenario) -> Result<(), Error> {
        let draft = self.folder.join("scenario.draft");
        fs::write(&draft, toml::to_string(scenario).map_err(Error::failed)?)?;
        Ok(fs::rename(draft, self.scenario())?)
    }

    pub(super) fn source(&self, registry: &Registry) -> Result<Source, Error> {
        Source::open(&self.scenario(), registry)
    }

    pub(super) fn case(&self, registry: &Registry) -> Result<Case, Error> {
        self.source(registry)?.load(&[])
    }

    /// Returns the folder of the files that programs on the nodes see in place of those in `/etc`.
    pub(super) fn etc(&self) -> PathBuf {
        self.folder.join("etc")
    }

    /// Returns the path of the log, which is the standard error of the daemon and the engine.
    pub(super) fn log(&self) -> PathBuf {
        self.folder.join("log")
    }

    pub(super) fn mpi_file(&self, kind: &str) -> PathBuf {
        self.folder.join(format!("mpi.{kind}"))
    }

    pub(super) fn control_socket(&self) -> PathBuf {
        self.folder.join("control.sock")
    }

    pub(super) fn engine_socket(&self) -> PathBuf {
        self.folder.join("engine.sock")
    }

    pub(super) fn connect_to_engine(&self) -> Result<UnixStream, Error> {
        UnixStream::connect(self.engine_socket()).map_err(|error| self.no_engine(&error))
    }

    /// Sends the engine a GET for `path`, or a POST if there is a `change`, and returns the response.
    pub(super) fn ask_engine<T: DeserializeOwned>(
        &self,
        path: &str,
        change: Option<&LinkChange>,
    ) -> Result<T, Error> {
        let stream = self.connect_to_engine()?;
        let ask = async {
            match change {
                Some(change) => http::post_json(stream, path, change).await,
                None => http::get_json(stream, path).await,
            }
        };
        let in_time = async { tokio::time::timeout(TIMEOUT, ask).await? };
        http::runtime()?.block_on(in_time).map_err(|error| self.no_engine(&error))
    }

    fn no_engine(&self, error: &io::Error) -> Error {
        let (name, log) = (&self.name, self.log());
        let remedy = format!(
            "unless it was killed, {} says why; `xorfabric down {name}` removes what is left",
            log.display()
        );
        Error::failed(format!("the engine of {name} does not answer: {error}")).remedy(remedy)
    }

    pub(super) fn manifest(&self) -> Result<Manifest, Error> {
        let path = self.folder.join("manifest.json");
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Manifest::default()),
            read => read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        }
        .map_err(Error::during(format!("read {}", path.display())))
    }

    pub(super) fn record(&self, manifest: &Manifest) -> io::Result<()> {
        let draft = self.folder.join("manifest.draft");
        fs::write(&draft, serde_json::to_vec(manifest)?)?;
        fs::rename(draft, self.folder.join("manifest.json"))
    }

    pub(super) fn erase(&self) -> io::Result<()> {
        fs::remove_dir_all(&self.folder)
    }
}
