//! Reading maps, and finding antibodies in them, through the library.

mod alterations;
#[path = "../common/mod.rs"]
mod common;
mod experimental;
mod failures;
mod file;
mod published;
mod reading;
mod search;
mod synthetic;
mod verifier;
