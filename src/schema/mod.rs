//! Plain data that several modules exchange.

pub mod codec;
pub mod competition;
pub mod count;
pub mod csv;
pub mod file_names;
pub mod history;
pub mod ids;
pub mod input;
pub mod part;
pub mod redaction;
pub mod rows;
pub mod settings;
