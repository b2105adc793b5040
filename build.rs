//! Turns the tests' two environment switches into `cfg`s, so that a test whose needs are not met
//! is reported as ignored instead of passing without having run.

fn main() {
    for (variable, cfg) in [("CRAI_SHARED", "shared"), ("CRAI_ORACLES", "oracles")] {
        println!("cargo::rerun-if-env-changed={variable}");
        if std::env::var_os(variable).is_some_and(|value| !value.is_empty()) {
            println!("cargo::rustc-cfg={cfg}");
        }
    }
}
