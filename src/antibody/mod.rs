//! Recognition of antibodies and of custom classes in atomic structures, and computation of the templates from them.

mod backbone;
mod consensus;
mod constant;
mod constant_template;
mod custom_template;
mod domain;
mod member;
mod profile;
mod recognize;

pub use consensus::{TemplateFrame, compute_templates};
pub use constant::ConstantDomains;
pub use constant_template::{ConstantTemplate, compute_constant_templates};
pub use custom_template::{ChainSelection, compute_custom_template};
pub use domain::{Domain, find_domains};
pub use member::ClassRecognizer;
pub use recognize::{Antibody, find_antibodies, find_antibodies_in_domains, find_antibodies_on_chains};
