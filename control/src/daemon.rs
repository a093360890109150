//! The control daemon: a JSON API from which engines install their tables.
//!
//! An engine needs it only at its start and after a fault, so forwarding goes on while it is dead.

use std::sync::Arc;

use axum::extract::{Path as Segment, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use xorfabric_proto::Invalid;
use xorfabric_proto::faults::Report;
use xorfabric_proto::table::Tables;

use crate::{Plan, find_node};

/// The HTTP route that returns all tables.
pub const TABLES: &str = "/v1/tables";
/// The HTTP route that takes a [`Report`] and returns new tables.
pub const UPDATE: &str = "/v1/update";
/// The HTTP route that returns the largest number of routers on any path.
pub const LONGEST_PATH: &str = "/v1/longest-path";

type Shared = State<Arc<Plan>>;

/// Returns the HTTP API that serves `plan`.
pub fn api(plan: Arc<Plan>) -> Router {
    Router::new()
        .route("/v1/settings", get(async |plan: Shared| Json(&plan.settings).into_response()))
        .route(TABLES, get(async |plan: Shared| Json(&plan.tables).into_response()))
        .route("/v1/tables/{node}", get(table_of_node))
        .route(UPDATE, post(update))
        .route(LONGEST_PATH, get(async |plan: Shared| Json(plan.proof.longest_path)))
        .route("/v1/levels", get(async |plan: Shared| Json(&plan.levels).into_response()))
        .route("/v1/tree", get(tree))
        .with_state(plan)
}

fn refused(error: Invalid) -> (StatusCode, String) {
    (StatusCode::UNPROCESSABLE_ENTITY, error.to_string())
}

async fn update(plan: Shared, Json(report): Json<Report>) -> Response {
    plan.update(&report).map(Json).map_err(refused).into_response()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TreeQuery {
    algorithm: String,
    root: String,
    hosts: Option<String>,
}

async fn tree(plan: Shared, Query(asked): Query<TreeQuery>) -> Response {
    let tree = plan.levels.tree(&asked.algorithm, &asked.root, asked.hosts.as_deref());
    tree.map(Json).map_err(refused).into_response()
}

async fn table_of_node(plan: Shared, Segment(name): Segment<String>) -> Response {
    let Tables { routers, adapters, .. } = &plan.tables;
    match find_node("node", &name, adapters.len(), routers.len()) {
        Ok(node) if node.router().is_some() => Json(&routers[node.position(0)]).into_response(),
        Ok(node) => Json(&adapters[node.position(0)]).into_response(),
        Err(error) => (StatusCode::NOT_FOUND, error.to_string()).into_response(),
    }
}
