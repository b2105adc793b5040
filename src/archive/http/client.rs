//! HTTP requests and their retry policy.
//!
//! Sockets are driven by a small tokio runtime, on which callers block from threads outside the compute pool.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use chrono::{DateTime, Utc};
use reqwest::header::{self, HeaderMap, HeaderName};
use reqwest::{Client, Method, Response, StatusCode, Url};
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;

use crate::error::{Classify, Error, ErrorKind, Result, ensure, format_error};
use crate::runtime::CancellationToken;
use crate::schema::redaction::redact_url;

const USER_AGENT: &str = concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION"));
const INITIAL_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// The number of retries of an optional request to a host that accepts no connection.
const MAX_UNREACHABLE_RETRIES: u32 = 2;
/// The time for which optional requests then fail without contacting that host.
const UNREACHABLE_PERIOD: Duration = Duration::from_secs(120);

/// The limits that apply to HTTP requests.
#[derive(Clone, Copy, Debug)]
pub struct RequestPolicy {
    /// The maximum number of concurrent connections to each host.
    pub max_connections_per_host: usize,
    /// The maximum number of retries after transient errors.
    pub max_retries: u32,
    /// The longest time without data. There is no limit on the duration of a whole transfer.
    pub read_timeout: Duration,
}

impl Default for RequestPolicy {
    fn default() -> RequestPolicy {
        RequestPolicy { max_connections_per_host: 4, max_retries: 6, read_timeout: Duration::from_secs(60) }
    }
}

/// Whether the caller can continue without a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Requirement {
    /// The request uses all its retries.
    Required,
    /// The request fails early if the host is unreachable.
    Optional,
}

/// The server or the file system reports that the file does not exist.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotFound(pub(in crate::archive) String);

/// The server responded to the request for `url` with an error status or page, which may concern only that file.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Refusal {
    pub url: Url,
    message: String,
}

/// The failure of one attempt.
pub(super) enum RequestError {
    /// A retry may succeed.
    Transient(Error),
    /// A transient error in which the host did not respond at all.
    Unreachable(Error),
    /// A retry would fail in the same way.
    Permanent(Error),
}

/// A blocking HTTP client that is shared by all threads of a run.
pub(in crate::archive) struct HttpClient {
    /// `None` only during `drop`.
    runtime: Option<Runtime>,
    client: Client,
    has_root_certificates: bool,
    policy: RequestPolicy,
    cancellation: CancellationToken,
    hosts: Mutex<HashMap<String, Arc<HostState>>>,
}

struct HostState {
    connection_permits: Semaphore,
    /// A `Retry-After` header applies to all requests to the host.
    retry_after_deadline: Mutex<Instant>,
    unreachable_deadline: Mutex<Instant>,
}

impl HttpClient {
    pub fn new(policy: RequestPolicy, cancellation: CancellationToken) -> Result<HttpClient> {
        let error_context = || "failed to create the HTTP client";
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
        let runtime = Some(runtime.or_kind(ErrorKind::HostUnavailable, error_context)?);
        // Transparent decompression would invalidate content lengths and byte ranges.
        let create_builder = || Client::builder().user_agent(USER_AGENT).no_gzip();
        // Building fails on a system without root certificates, where plain HTTP must still work.
        let client = create_builder().build();
        let has_root_certificates = client.is_ok();
        let client = client.or_else(|_| create_builder().tls_certs_only([]).build());
        let client = client.or_kind(ErrorKind::HostUnavailable, error_context)?;
        Ok(HttpClient { runtime, client, has_root_certificates, policy, cancellation, hosts: Mutex::default() })
    }

    /// Calls `operation` while holding one of the connection permits of the host of `url`.
    pub fn with_connection<T>(
        &self,
        url: &Url,
        need: Requirement,
        operation: impl FnOnce(&HostConnection) -> Result<T>,
    ) -> Result<T> {
        let origin = url.origin().ascii_serialization();
        let create_state = || HostState {
            connection_permits: Semaphore::new(self.policy.max_connections_per_host),
            retry_after_deadline: Mutex::new(Instant::now()),
            unreachable_deadline: Mutex::new(Instant::now()),
        };
        let host = self.hosts.lock().unwrap().entry(origin).or_insert_with(|| Arc::new(create_state())).clone();
        let _permit = self.run_with_timeout(host.connection_permits.acquire(), Duration::MAX)?;
        let is_unreachable = *host.unreachable_deadline.lock().unwrap() > Instant::now();
        ensure!(need == Requirement::Required || !is_unreachable, HostUnavailable, "the server cannot be reached");
        operation(&HostConnection { client: self, host: &host, url, need })
    }

    /// Blocks until `future` completes, `timeout` elapses or the client is cancelled.
    fn run_with_timeout<T>(&self, future: impl Future<Output = T>, timeout: Duration) -> Result<T> {
        let start = Instant::now();
        self.runtime.as_ref().expect("the client is not being dropped").block_on(async {
            let mut future = pin!(future);
            loop {
                self.cancellation.check()?;
                if let Ok(value) = tokio::time::timeout(CancellationToken::POLL_INTERVAL, &mut future).await {
                    return Ok(value);
                }
                let seconds = timeout.as_secs_f64();
                ensure!(start.elapsed() < timeout, HostUnavailable, "the server stalled for {seconds} s");
            }
        })
    }

    fn classify_send_error(&self, error: reqwest::Error) -> RequestError {
        let (is_connect, is_invalid_address) = (error.is_connect(), error.is_redirect() || error.is_builder());
        let cause = format_root_cause(error);
        // reqwest does not expose the TLS library's error type.
        if cause.contains("invalid peer certificate") {
            let advice = match (self.has_root_certificates, cause.contains("UnknownIssuer")) {
                (false, _) => {
                    "; this system has no root certificates: install them, or set SSL_CERT_FILE to a PEM file"
                }
                (true, true) => {
                    "; to trust its certificate authority, set SSL_CERT_FILE to a PEM file that contains it"
                }
                (true, false) => "",
            };
            RequestError::Permanent(format_error!(HostUnavailable, "cannot verify the server: {cause}{advice}"))
        } else if is_connect {
            RequestError::Unreachable(format_error!(HostUnavailable, "cannot connect: {cause}"))
        } else if is_invalid_address {
            RequestError::Permanent(format_error!(Fetch, "invalid URL or redirect: {cause}"))
        } else {
            RequestError::Transient(format_error!(HostUnavailable, "the connection broke: {cause}"))
        }
    }
}

impl Drop for HttpClient {
    fn drop(&mut self) {
        // Dropping the runtime would wait for a pending DNS lookup, which cannot be cancelled.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_timeout(CancellationToken::POLL_INTERVAL);
        }
    }
}

/// Sends requests for one URL, under one of its host's connection permits.
pub(in crate::archive) struct HostConnection<'a> {
    client: &'a HttpClient,
    host: &'a HostState,
    url: &'a Url,
    need: Requirement,
}

impl HostConnection<'_> {
    /// Requests the file's version with `HEAD`. Returns `None` if the server rejects that or sends no validator.
    pub fn request_version(&self) -> Result<Option<String>> {
        self.run_with_retries(|| {
            let response = self.send_request(Method::HEAD, HeaderMap::new())?;
            match response.status() {
                StatusCode::METHOD_NOT_ALLOWED | StatusCode::NOT_IMPLEMENTED | StatusCode::FORBIDDEN => Ok(None),
                _ => Ok(get_version(&self.check_status(response)?)),
            }
        })
    }

    /// Calls `attempt` until it succeeds, fails permanently or has used all retries, with exponential backoff.
    pub(super) fn run_with_retries<T>(&self, mut attempt: impl FnMut() -> Result<T, RequestError>) -> Result<T> {
        let max_retries = self.client.policy.max_retries;
        let mut retry_count = 0;
        loop {
            let error = match attempt() {
                Ok(value) => return Ok(value),
                Err(RequestError::Permanent(error)) => return Err(error),
                Err(RequestError::Unreachable(error))
                    if self.need == Requirement::Optional
                        && retry_count >= max_retries.min(MAX_UNREACHABLE_RETRIES) =>
                {
                    *self.host.unreachable_deadline.lock().unwrap() = Instant::now() + UNREACHABLE_PERIOD;
                    return Err(error);
                }
                Err(RequestError::Transient(error) | RequestError::Unreachable(error)) => error,
            };
            self.client.cancellation.check()?;
            if retry_count >= max_retries {
                let context = format!("failed {} times", retry_count + 1);
                return Err(if retry_count == 0 { error } else { error.context(context) });
            }
            let backoff = INITIAL_BACKOFF.saturating_mul(2u32.saturating_pow(retry_count)).min(MAX_BACKOFF);
            // Jitter keeps the tasks of a job array from retrying simultaneously.
            let backoff = backoff.mul_f64(rand::random_range(0.75..1.25));
            retry_count += 1;
            let (url, seconds) = (redact_url(self.url.as_str()), backoff.as_secs_f64());
            log::debug!("{url}: {error}; retry {retry_count} of {max_retries} in {seconds:.1} s");
            self.client.cancellation.sleep(backoff)?;
        }
    }

    /// Waits for the host's `Retry-After` deadline, sends one request, and returns the response with any status.
    pub(super) fn send_request(&self, method: Method, headers: HeaderMap) -> Result<Response, RequestError> {
        let get_delay = || self.host.retry_after_deadline.lock().unwrap().checked_duration_since(Instant::now());
        while let Some(delay) = get_delay() {
            self.client.cancellation.sleep(delay).map_err(RequestError::Permanent)?;
        }
        let request = self.client.client.request(method, self.url.clone()).headers(headers);
        let result = self.client.run_with_timeout(async { request.send().await }, self.client.policy.read_timeout);
        result.map_err(RequestError::Unreachable)?.map_err(|error| self.client.classify_send_error(error))
    }

    /// Returns `response` if its status is a success, and otherwise classifies the status.
    pub(super) fn check_status(&self, response: Response) -> Result<Response, RequestError> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let message = format!("the server answered {status}");
        Err(match status.as_u16() {
            404 | 410 => RequestError::Permanent(Error::new(ErrorKind::NotFound, NotFound(message))),
            // A firewall or a proxy that blocks this client answers every request in this way.
            401 | 403 => RequestError::Permanent(self.create_refusal(message)),
            407 => RequestError::Permanent(format_error!(HostUnavailable, message)),
            408 | 429 | 500.. => {
                let retry_after = get_header(&response, header::RETRY_AFTER);
                if let Some(delay) = retry_after.and_then(|value| parse_retry_after(value, Utc::now())) {
                    let mut deadline = self.host.retry_after_deadline.lock().unwrap();
                    *deadline = (*deadline).max(Instant::now() + delay.min(MAX_RETRY_AFTER));
                }
                RequestError::Transient(match status.is_client_error() {
                    true => format_error!(HostUnavailable, message),
                    false => self.create_refusal(message),
                })
            }
            _ => RequestError::Permanent(format_error!(Fetch, message)),
        })
    }

    pub(super) fn create_refusal(&self, message: impl Into<String>) -> Error {
        Error::new(ErrorKind::HostUnavailable, Refusal { url: self.url.clone(), message: message.into() })
    }

    /// Returns the next chunk of the body, or `None` at its end.
    pub(super) fn read_chunk(&self, response: &mut Response) -> Result<Option<Bytes>> {
        let chunk = self.client.run_with_timeout(response.chunk(), self.client.policy.read_timeout)?;
        chunk.map_err(|error| format_error!(HostUnavailable, "the download was cut off: {}", format_root_cause(error)))
    }
}

/// Returns the innermost message of `error`. The outer ones repeat it, or contain the unredacted URL.
fn format_root_cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |&cause| cause.source());
    causes.last().expect("the chain starts with the error").to_string()
}

pub(super) fn get_header(response: &Response, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

/// Returns the ETag, or else the length and modification time. A length alone does not identify a version.
pub(super) fn get_version(response: &Response) -> Option<String> {
    if let Some(etag) = get_header(response, header::ETAG) {
        return Some(etag.to_owned());
    }
    let last_modified = get_header(response, header::LAST_MODIFIED)?;
    Some(match get_header(response, header::CONTENT_LENGTH) {
        Some(length) => format!("{length} {last_modified}"),
        None => last_modified.to_owned(),
    })
}

fn parse_retry_after(value: &str, now: DateTime<Utc>) -> Option<Duration> {
    match value.trim().parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => (DateTime::parse_from_rfc2822(value).ok()?.to_utc() - now).to_std().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_accepts_seconds_or_date() {
        let now = "2026-10-21T07:27:00Z".parse().unwrap();
        assert_eq!(parse_retry_after("7", now), Some(Duration::from_secs(7)));
        assert_eq!(parse_retry_after("Wed, 21 Oct 2026 07:28:00 GMT", now), Some(Duration::from_secs(60)));
        assert_eq!(parse_retry_after("Wed, 21 Oct 2026 07:00:00 GMT", now), None);
        assert_eq!(parse_retry_after("soon", now), None);
    }
}
