//! A response body as a reader that resumes after a broken connection.

use std::io::{self, Read};

use bytes::{Buf, Bytes};
use reqwest::header::{self, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Method, Response, StatusCode};

use super::client::{HostConnection, RequestError, get_header, get_version};
use crate::archive::checksum::ChecksumMismatch;
use crate::error::{Error, ErrorKind, Result, ensure, format_error};
use crate::map::{MissingExtendedHeader, UnsupportedMap};

/// The number of times that a complete but unreadable body is downloaded again, in case it was corrupted in transit.
const MAX_CORRUPT_BODY_RETRIES: u32 = 1;
/// The number of leading bytes that are searched for HTML markup.
const HTML_PROBE_BYTES: usize = 512;

/// Passes the body and its version to `consume`, and calls it again whenever a broken download cannot be resumed.
pub(in crate::archive) fn download<T>(
    connection: &HostConnection,
    mut consume: impl FnMut(&mut dyn Read, Option<&str>) -> Result<T>,
) -> Result<T> {
    let mut pending_response = None;
    let mut corrupt_retry_count = 0;
    connection.run_with_retries(|| {
        let response = match pending_response.take() {
            Some(response) => response,
            None => connection.check_status(connection.send_request(Method::GET, HeaderMap::new())?)?,
        };
        let version = get_version(&response);
        let mut body = ResumableBody::new(connection, response).map_err(RequestError::Transient)?;
        consume(&mut body, version.as_deref()).map_err(|error| match body.state {
            BodyState::Restart { cause, full_response } => {
                pending_response = full_response;
                RequestError::Transient(cause)
            }
            BodyState::Failed(cause) => RequestError::Permanent(cause),
            BodyState::Complete | BodyState::Resumed
                if corrupt_retry_count < MAX_CORRUPT_BODY_RETRIES && may_indicate_corruption(&error) =>
            {
                corrupt_retry_count += 1;
                RequestError::Transient(error)
            }
            _ => RequestError::Permanent(error),
        })
    })
}

/// Requests the first bytes of the file once, and fails unless they arrive. An error page may answer `HEAD` with 200.
pub(in crate::archive) fn probe_file(connection: &HostConnection) -> Result<()> {
    let range = HeaderValue::try_from(format!("bytes=0-{}", HTML_PROBE_BYTES - 1)).expect("the range is ASCII");
    let response = connection.send_request(Method::GET, HeaderMap::from_iter([(header::RANGE, range)]));
    match response.and_then(|response| connection.check_status(response)) {
        Ok(mut response) => read_first_chunk(connection, &mut response).map(drop),
        Err(RequestError::Transient(error) | RequestError::Unreachable(error) | RequestError::Permanent(error)) => {
            Err(error)
        }
    }
}

/// Reads the first chunk of `response`, and checks that it is the start of a file.
fn read_first_chunk(connection: &HostConnection, response: &mut Response) -> Result<Bytes> {
    let chunk = connection.read_chunk(response)?;
    let chunk = chunk.ok_or_else(|| connection.create_refusal("the server sent an empty file"))?;
    if is_html_page(get_header(response, header::CONTENT_TYPE).unwrap_or_default(), &chunk) {
        return Err(connection.create_refusal("the server sent an HTML page instead of the file"));
    }
    Ok(chunk)
}

/// Returns whether a consumer's `error` could result from a body that was corrupted in transit.
fn may_indicate_corruption(error: &Error) -> bool {
    use ErrorKind::{Cache, Cancelled, OutOfMemory, Skipped};
    let is_unrelated =
        matches!(error.kind(), Skipped(_) | OutOfMemory | Cache | Cancelled) || error.is::<ChecksumMismatch>();
    !(is_unrelated || error.is::<UnsupportedMap>() || error.is::<MissingExtendedHeader>())
}

enum BodyState {
    Streaming,
    /// Streaming from a range request.
    Resumed,
    Complete,
    /// The download must start again from the first byte.
    Restart {
        cause: Error,
        /// The reply to the range request, if that is the whole file. It is used because servers block clients that
        /// abort many downloads.
        full_response: Option<Response>,
    },
    Failed(Error),
}

/// The outcome of a range request.
enum Resumption {
    /// The response continues the body, and this is its first chunk.
    Accepted(Response, Bytes),
    /// The server cannot continue the body. It may have sent the whole file instead.
    Rejected(Option<Response>),
}

struct ResumableBody<'a> {
    connection: &'a HostConnection<'a>,
    response: Response,
    /// The strong ETag or else the modification time, for `If-Range`, which accepts no weak ETag.
    validator: Option<(HeaderName, HeaderValue)>,
    content_length: Option<u64>,
    received_bytes: u64,
    buffer: Bytes,
    state: BodyState,
}

impl<'a> ResumableBody<'a> {
    fn new(connection: &'a HostConnection, mut response: Response) -> Result<ResumableBody<'a>> {
        let status = response.status();
        ensure!(status == StatusCode::OK, Fetch, "the server answered {status} to a request for the whole file");
        let validator = [header::ETAG, header::LAST_MODIFIED].into_iter().find_map(|name| {
            let value = response.headers().get(&name).filter(|value| !value.as_bytes().starts_with(b"W/"))?;
            Some((name, value.clone()))
        });
        let content_length = response.content_length();
        let buffer = read_first_chunk(connection, &mut response)?;
        let (received_bytes, state) = (buffer.len() as u64, BodyState::Streaming);
        Ok(ResumableBody { connection, response, validator, content_length, received_bytes, buffer, state })
    }

    /// Refills `buffer`, or sets `state` to the reason why there is no more data.
    fn fill_buffer(&mut self) {
        let cause = match self.connection.read_chunk(&mut self.response) {
            Ok(Some(chunk)) => return self.buffer_chunk(chunk),
            Ok(None) if self.content_length.is_none_or(|length| self.received_bytes >= length) => {
                return self.state = BodyState::Complete;
            }
            Ok(None) => create_truncation_error(),
            Err(cause) => cause,
        };
        // Without a validator, the rest could come from another version of the file.
        let (Some(length), Some(validator)) = (self.content_length, &self.validator) else {
            return self.state = BodyState::Restart { cause, full_response: None };
        };
        // Each resumption has its own retries, so a download that makes progress never runs out of them.
        self.state = match self.connection.run_with_retries(|| self.request_remainder(length, validator)) {
            Ok(Resumption::Accepted(response, chunk)) => {
                log::debug!("{cause}; resumed at byte {} of {length}", self.received_bytes);
                self.response = response;
                self.buffer_chunk(chunk);
                BodyState::Resumed
            }
            Ok(Resumption::Rejected(full_response)) => BodyState::Restart { cause, full_response },
            Err(error) => BodyState::Failed(error),
        };
    }

    fn buffer_chunk(&mut self, chunk: Bytes) {
        self.received_bytes += chunk.len() as u64;
        self.buffer = chunk;
    }

    /// Requests the bytes from `received_bytes` to `length`, provided that the file still has `validator`.
    fn request_remainder(
        &self,
        length: u64,
        validator: &(HeaderName, HeaderValue),
    ) -> Result<Resumption, RequestError> {
        let (validator_name, expected_validator) = validator;
        let range = HeaderValue::try_from(format!("bytes={}-", self.received_bytes)).expect("the range is ASCII");
        let headers = HeaderMap::from_iter([(header::RANGE, range), (header::IF_RANGE, expected_validator.clone())]);
        let response = self.connection.send_request(Method::GET, headers)?;
        if response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            return Ok(Resumption::Rejected(None));
        }
        let mut response = self.connection.check_status(response)?;
        let expected_range = format!("bytes {}-{}/{length}", self.received_bytes, length.saturating_sub(1));
        // A partial response must repeat the ETag, but may omit Last-Modified (RFC 9110, section 15.3.7).
        let is_same_version = match response.headers().get(validator_name) {
            Some(actual_validator) => actual_validator == expected_validator,
            None => *validator_name == header::LAST_MODIFIED,
        };
        let is_continuation = response.status() == StatusCode::PARTIAL_CONTENT
            && get_header(&response, header::CONTENT_RANGE) == Some(&expected_range)
            && is_same_version;
        if !is_continuation {
            return Ok(Resumption::Rejected((response.status() == StatusCode::OK).then_some(response)));
        }
        let chunk = self.connection.read_chunk(&mut response);
        let chunk = chunk.and_then(|chunk| chunk.ok_or_else(create_truncation_error));
        Ok(Resumption::Accepted(response, chunk.map_err(RequestError::Transient)?))
    }
}

impl Read for ResumableBody<'_> {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        while self.buffer.is_empty() {
            match self.state {
                BodyState::Streaming | BodyState::Resumed => self.fill_buffer(),
                BodyState::Complete => return Ok(0),
                // `download` replaces this error by the cause in the state.
                BodyState::Restart { .. } | BodyState::Failed(_) => return Err(io::ErrorKind::ConnectionAborted.into()),
            }
        }
        let byte_count = output.len().min(self.buffer.len());
        self.buffer.copy_to_slice(&mut output[..byte_count]);
        Ok(byte_count)
    }
}

fn create_truncation_error() -> Error {
    format_error!(HostUnavailable, "the download ended early")
}

/// Examines `first_chunk` as well as `content_type`, because servers mislabel both pages and files.
fn is_html_page(content_type: &str, first_chunk: &[u8]) -> bool {
    let text = String::from_utf8_lossy(&first_chunk[..first_chunk.len().min(HTML_PROBE_BYTES)]).to_lowercase();
    let is_markup = text.trim_start_matches('\u{feff}').trim_start().starts_with('<') && !text.contains('\0');
    is_markup
        && (content_type.contains("html") && !text.contains("<?xml")
            || text.contains("<html")
            || text.contains("<!doctype html"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn html_is_detected_regardless_of_content_type() {
        assert!(is_html_page("application/gzip", b"\n<!DOCTYPE HTML PUBLIC>"));
        assert!(is_html_page("text/html", b"<h1>Down for maintenance</h1>"));
        assert!(!is_html_page("text/html", b"<?xml version='1.0'?><emd>"));
        assert!(!is_html_page("text/html", b"<\0\0\0<\0\0\0"), "a map that is 60 voxels wide");
    }
}
