//! The client of a control daemon on a Unix socket.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use xorfabric_control::daemon::{LONGEST_PATH, TABLES, UPDATE};
use xorfabric_dataplane::Daemon;
use xorfabric_proto::faults::{Report, Update};
use xorfabric_proto::table::Tables;

use super::http;

/// The time to wait for an update, which is far longer than the largest fabric's tables take. A daemon that has been
/// stopped never answers.
const TIMEOUT: Duration = Duration::from_secs(300);

/// Returns the verified tables of the daemon at `path`, and the most routers on any path in those tables.
pub fn fetch_tables(path: &Path) -> io::Result<(Tables, usize)> {
    http::runtime()?.block_on(async {
        let tables: Tables = http::get_json(UnixStream::connect(path)?, TABLES).await?;
        tables.verify().map_err(io::Error::other)?;
        Ok((tables, http::get_json(UnixStream::connect(path)?, LONGEST_PATH).await?))
    })
}

fn fetch_update(path: &Path, tables: &Tables, report: &Report) -> io::Result<Update> {
    let stream = UnixStream::connect(path)?;
    let ask =
        async { tokio::time::timeout(TIMEOUT, http::post_json(stream, UPDATE, report)).await? };
    let update = http::runtime()?.block_on(ask)?;
    tables.verify_update(&update).map_err(io::Error::other)?;
    Ok(update)
}

/// Returns the daemon at `path` for an engine with these `tables`. While the daemon does not answer, the engine
/// keeps its tables and asks again.
pub fn remote(path: PathBuf, tables: Arc<Tables>) -> Daemon {
    let mut has_warned = false;
    Box::new(move |report| {
        let update = fetch_update(&path, &tables, report);
        if let Some(error) = update.as_ref().err().filter(|_| !has_warned) {
            tracing::warn!("the control daemon gives no new tables: {error}");
        }
        has_warned = update.is_err();
        let (down, suspected) = (report.down.len(), report.suspected.len());
        tracing::debug!(down, suspected, answered = !has_warned, "asked for new tables");
        update
    })
}

#[cfg(test)]
mod tests {
    use xorfabric_control::{Plan, daemon};
    use xorfabric_dataplane::Mechanisms;
    use xorfabric_proto::settings::{Drain, Settings};

    use super::*;

    /// Returns a plan after `change` has edited it, with the tables that a daemon for that plan serves.
    fn served(change: fn(&mut Plan)) -> (Arc<Plan>, io::Result<Tables>) {
        let topology =
            r#"{"kind": "torus", "dims": [4, 3], "loss": 0.1, "host_rate": "unlimited"}"#;
        let mut settings =
            Settings { topology: serde_json::from_str(topology).unwrap(), ..Default::default() };
        settings.coding.drain = Drain::Xor;
        let mut plan = Plan::new(settings, &Default::default(), &Mechanisms::default()).unwrap();
        change(&mut plan);
        let (plan, folder) = (Arc::new(plan), tempfile::tempdir().unwrap());
        let path = folder.path().join("socket");
        let serving = http::serve(
            http::listen(&path).unwrap(),
            daemon::api(plan.clone()),
            std::future::pending(),
        );
        std::thread::spawn(|| http::runtime()?.block_on(serving));
        (plan, fetch_tables(&path).map(|(tables, _)| tables))
    }

    #[test]
    fn tables_arrive_as_they_were_built_unless_they_contradict_themselves() {
        let (plan, tables) = served(|_| {});
        assert_eq!(tables.unwrap(), plan.tables);
        let error = served(|plan| drop(plan.tables.routers[1].ports.pop())).1.unwrap_err();
        assert!(error.to_string().contains("the table of r"), "{error}");
    }
}
