//! Compiles a CUDA source file to PTX on standard output. `kernels/build.sh` runs it with the pinned NVRTC.
//!
//! Usage: `ptx SOURCE ARCHITECTURE`, for example `ptx kernels/forward/kernels.cu compute_80`.

use std::error::Error;

use cudarc::nvrtc::{CompileError, CompileOptions, compile_ptx_with_opts};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, source, architecture] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: ptx SOURCE ARCHITECTURE".into());
    };
    let directory = source.rsplit_once('/').map_or(".", |(directory, _)| directory);
    let options = CompileOptions {
        include_paths: vec![directory.into()],
        options: vec!["--std=c++17".into(), format!("--gpu-architecture={architecture}")],
        ..CompileOptions::default()
    };
    match compile_ptx_with_opts(std::fs::read_to_string(source)?, options) {
        Ok(ptx) => print!("{}", ptx.to_src()),
        Err(CompileError::CompileError { log, .. }) => {
            eprintln!("{}", log.to_string_lossy());
            return Err(format!("cannot compile {source}").into());
        }
        Err(error) => return Err(error.into()),
    }
    Ok(())
}
