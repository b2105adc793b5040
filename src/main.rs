use crai_batch::runtime::allocator::HugePageAllocator;

#[global_allocator]
static ALLOCATOR: HugePageAllocator = HugePageAllocator;

fn main() -> std::process::ExitCode {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    if let (Some(first), Ok(program)) = (arguments.first_mut(), std::env::current_exe()) {
        *first = program.into();
    }
    crai_batch::cli::run_command(&arguments)
}
