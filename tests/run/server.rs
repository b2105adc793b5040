//! A loopback HTTP server that mocks EMDB and the PDB, with fault injection.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// A fault that is injected into one GET request.
#[derive(Clone, Debug)]
pub enum Fault {
    /// An empty response with this status.
    Status(u16),
    /// Status 429, with this many seconds in `Retry-After`.
    RetryAfter(u64),
    /// A TCP reset instead of a response.
    Reset,
    /// Half of the body, then no data until the client disconnects.
    Stall,
    /// Half of the body, then the connection is closed.
    Truncate,
    /// The same truncation, in a response without `Content-Length`.
    TruncateWithoutLength,
    /// An HTML error page with status 200.
    HtmlPage,
    /// The whole file in response to a range request.
    IgnoreRange,
    /// Status 206 with a range that starts at byte 0, regardless of the requested range.
    WrongRange,
    /// The file is replaced by this content just before the request is served.
    Replace(Vec<u8>),
    /// The body in ten chunks, with this delay before each.
    Throttle(Duration),
}

/// A request that the server received.
#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// Percent-decoded, without the query.
    pub path: String,
    /// Keyed by lower-case name.
    pub headers: HashMap<String, String>,
    pub received_at: Instant,
}

impl Request {
    /// Returns whether this requests only the first bytes of a file, to test whether the host works.
    pub fn is_probe(&self) -> bool {
        self.headers.get("range").is_some_and(|range| !range.ends_with('-'))
    }
}

struct ServedFile {
    content: Vec<u8>,
    etag: Option<String>,
}

#[derive(Default)]
struct ServerState {
    files: HashMap<String, Arc<ServedFile>>,
    faults: HashMap<String, VecDeque<Fault>>,
    persistent_faults: HashMap<String, Fault>,
    request_log: Vec<Request>,
    omits_etags: bool,
    outage_status: Option<u16>,
    throttled_response_count: usize,
    max_throttled_response_count: usize,
}

impl ServerState {
    fn put_file(&mut self, path: &str, content: Vec<u8>) {
        let etag = (!self.omits_etags).then(|| format!("\"{:08x}\"", crc32fast::hash(&content)));
        self.files.insert(path.to_owned(), Arc::new(ServedFile { content, etag }));
    }
}

pub struct Server {
    /// The origin, without a trailing slash.
    pub url: String,
    state: Arc<Mutex<ServerState>>,
}

impl Server {
    pub fn start() -> Server {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Server { url: format!("http://{}", listener.local_addr().unwrap()), state: Arc::default() };
        let state = server.state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = state.clone();
                // An error means that the client disconnected, or that an injected fault closed the connection.
                std::thread::spawn(move || handle_connection(stream, &state).ok());
            }
        });
        server
    }

    /// Serves `content` at `path`.
    pub fn put_file(&self, path: &str, content: impl Into<Vec<u8>>) {
        self.state.lock().unwrap().put_file(path, content.into());
    }

    /// Makes `path` answer 404.
    pub fn remove_file(&self, path: &str) {
        self.state.lock().unwrap().files.remove(path);
    }

    /// Serves the files that are added from now on without a validator.
    pub fn omit_etags(&self) {
        self.state.lock().unwrap().omits_etags = true;
    }

    /// Answers every request from now on, including HEAD requests, with `status`.
    pub fn fail_all_requests(&self, status: u16) {
        self.state.lock().unwrap().outage_status = Some(status);
    }

    /// Replaces the faults that are injected into the next GET requests for `path`, one for each request.
    /// Probes get none of them.
    pub fn inject_faults(&self, path: &str, faults: impl IntoIterator<Item = Fault>) {
        self.state.lock().unwrap().faults.insert(path.to_owned(), faults.into_iter().collect());
    }

    /// Injects `fault` into every GET request for `path`, including probes, until it is replaced or is `None`.
    pub fn set_persistent_fault(&self, path: &str, fault: Option<Fault>) {
        let faults = &mut self.state.lock().unwrap().persistent_faults;
        faults.remove(path);
        faults.extend(fault.map(|fault| (path.to_owned(), fault)));
    }

    /// Returns the requests that were received since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state.lock().unwrap().request_log)
    }

    /// Returns the peak number of throttled responses that were in progress at once.
    pub fn get_peak_concurrency(&self) -> usize {
        self.state.lock().unwrap().max_throttled_response_count
    }
}

fn handle_connection(mut stream: TcpStream, state: &Mutex<ServerState>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    loop {
        let (request, request_length) = peek_request(&stream)?;
        let (file, fault) = {
            let mut state = state.lock().unwrap();
            state.request_log.push(request.clone());
            let is_get = request.method == "GET";
            let faults = state.faults.get_mut(&request.path).filter(|_| is_get && !request.is_probe());
            let fault = faults.and_then(VecDeque::pop_front).or(state.outage_status.map(Fault::Status));
            let fault = fault.or_else(|| state.persistent_faults.get(&request.path).filter(|_| is_get).cloned());
            if let Some(Fault::Replace(content)) = &fault {
                state.put_file(&request.path, content.clone());
            }
            (state.files.get(&request.path).cloned(), fault)
        };
        if let Some(Fault::Reset) = fault {
            // Closing a socket that has unread bytes sends a reset.
            return Ok(());
        }
        stream.read_exact(&mut vec![0; request_length])?;
        match (fault, file) {
            (Some(Fault::Status(status)), _) => send_headers(&mut stream, status, "Content-Length: 0\r\n")?,
            (Some(Fault::RetryAfter(seconds)), _) => {
                send_headers(&mut stream, 429, &format!("Retry-After: {seconds}\r\nContent-Length: 0\r\n"))?
            }
            (Some(Fault::HtmlPage), _) => {
                let page = "<!DOCTYPE html><html><body>We will be back soon</body></html>";
                let headers = format!("Content-Type: text/html\r\nContent-Length: {}\r\n", page.len());
                send_headers(&mut stream, 200, &headers)?;
                stream.write_all(page.as_bytes())?
            }
            (_, None) => send_headers(&mut stream, 404, "Content-Length: 0\r\n")?,
            (fault, Some(file)) => send_file(&mut stream, &request, &file, fault, state)?,
        }
    }
}

fn send_file(
    stream: &mut TcpStream,
    request: &Request,
    ServedFile { content, etag }: &ServedFile,
    fault: Option<Fault>,
    state: &Mutex<ServerState>,
) -> io::Result<()> {
    let is_same_version = request.headers.get("if-range").is_none_or(|expected| Some(expected) == etag.as_ref());
    let requested_range = request.headers.get("range").filter(|_| is_same_version && !request.is_probe());
    let range_start = match fault {
        Some(Fault::IgnoreRange) => None,
        Some(Fault::WrongRange) => Some(0),
        _ => requested_range.map(|range| range["bytes=".len()..].trim_end_matches('-').parse().unwrap()),
    };
    let body = &content[range_start.unwrap_or(0)..];
    let mut headers = etag.as_ref().map_or(String::new(), |etag| format!("ETag: {etag}\r\n"));
    if !matches!(fault, Some(Fault::TruncateWithoutLength)) {
        headers += &format!("Content-Length: {}\r\n", body.len());
    }
    if let Some(start) = range_start {
        headers += &format!("Content-Range: bytes {start}-{}/{}\r\n", content.len() - 1, content.len());
    }
    send_headers(stream, if range_start.is_some() { 206 } else { 200 }, &headers)?;
    match fault {
        _ if request.method == "HEAD" => Ok(()),
        Some(Fault::Truncate | Fault::TruncateWithoutLength | Fault::Stall) => {
            stream.write_all(&body[..body.len() / 2])?;
            if let Some(Fault::Stall) = fault {
                io::copy(stream, &mut io::sink())?;
            }
            Err(io::ErrorKind::ConnectionAborted.into())
        }
        Some(Fault::Throttle(delay)) => body.chunks(body.len().div_ceil(10)).try_for_each(|chunk| {
            let mut guard = state.lock().unwrap();
            guard.throttled_response_count += 1;
            guard.max_throttled_response_count = guard.max_throttled_response_count.max(guard.throttled_response_count);
            drop(guard);
            std::thread::sleep(delay);
            state.lock().unwrap().throttled_response_count -= 1;
            stream.write_all(chunk)
        }),
        _ => stream.write_all(body),
    }
}

fn send_headers(stream: &mut TcpStream, status: u16, headers: &str) -> io::Result<()> {
    stream.write_all(format!("HTTP/1.1 {status} Mock\r\n{headers}\r\n").as_bytes())
}

/// Returns the next request and its length in bytes, without consuming it.
fn peek_request(stream: &TcpStream) -> io::Result<(Request, usize)> {
    const HEADER_TERMINATOR: &str = "\r\n\r\n";
    let mut buffer = [0; 4096];
    loop {
        let length = stream.peek(&mut buffer)?;
        if length == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let text = String::from_utf8_lossy(&buffer[..length]);
        let Some((text, _)) = text.split_once(HEADER_TERMINATOR) else { continue };
        let tokens: Vec<_> = text.split([' ', '?']).collect();
        let path = percent_encoding::percent_decode_str(tokens[1]).decode_utf8_lossy().into_owned();
        let headers = text.lines().filter_map(|line| line.split_once(": "));
        let headers = headers.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect();
        let request = Request { method: tokens[0].to_owned(), path, headers, received_at: Instant::now() };
        return Ok((request, text.len() + HEADER_TERMINATOR.len()));
    }
}
