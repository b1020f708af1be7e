//! Differential tests: generated code leaves the same registers, flags and memory when it is
//! translated, and valgrind sees the same accesses.

use std::collections::BTreeMap;

use crate::support::{Mode, Sandbox, Source};

const REGISTERS: [&str; 15] =
    ["rax", "rbx", "rcx", "rdx", "rsi", "rdi", "rbp", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15"];
const CONDITIONS: [&str; 16] = ["o", "no", "b", "ae", "e", "ne", "be", "a", "s", "ns", "p", "np", "l", "ge", "le", "g"];

/// Templates. `A`, `B` and `C` become different registers, `M` memory, `N` a small number, `Z` a
/// condition, `L` a new label and `I` more code. No flag is read while it is undefined.
#[rustfmt::skip]
const SCALAR: &[&str] = &[
    "add A, M", "adc M, A", "sbb A, M", "sub A, B", "adc A, B", "cmp M, A", "neg qword ptr M", "inc qword ptr M",
    "dec A", "mov A, M", "mov M, A", "xchg M, A", "lock xadd M, A", "lock cmpxchg M, A", "movsx A, word ptr M",
    "lea A, [B + C * 4 + N]", "not A", "bswap A", "cmovZ A, M", "setZ byte ptr M", "cmc", "lahf", "sahf",
    "imul A, M; cmp A, B", "xor M, A; cmp A, C", "and ecx, 1; cmp A, B; rol qword ptr M, cl",
    "mov [rsp - 8 * N - 8], A; mov B, [rsp - 8 * N - 8]", "push qword ptr M; pop A", "push A; pop qword ptr [rip + arena + N]",
    "pushfq; pop A; and A, 0x8d5; cmp A, B", "add fs:thread_word@tpoff, A", "prefetcht0 M", "nop dword ptr M",
    "push rbp; mov rbp, rsp; sub rsp, 16; mov [rbp - 8], r11; add r11, [rsp + 8]; leave",
];
#[rustfmt::skip]
const CONTROL: &[&str] = &[
    "jZ L; I; L:", "jZ L; I; I; I; L:", "jrcxz L; add A, M; L:", "mov ecx, N + 1; L: adc r11, [rip + arena + 64]; loop L",
    "mov B, N + 1; L: adc A, [rip + arena + N]; dec B; jnz L",
    "lea A, [rip + arena]; mov B, N + 1; L: adc C, [A + B * 8]; dec B; jnz L; mov A, C",
    "call L; jmp L_end; L: I; ret; L_end:", "push A; call L; jmp L_end; L: I; ret 8; L_end:",
    "lea A, [rip + L]; jmp A; ud2; L: mov A, B", "lea A, [rip + L]; call A; jmp L_end; L: mov A, B; I; ret; L_end:",
    "call [rip + L_slot]; jmp L_end; L: I; ret; .data; L_slot: .quad L; .text; L_end:",
    "lea A, [rip + L]; push A; mov A, C; ret; L:",
    "lea rsi, [rip + arena + N]; lea rdi, [rip + arena + 2048]; and ecx, 255; cmp A, A; rep movsb; mov esi, ecx; mov edi, eax",
    "lea rdi, [rip + arena + 4096]; mov ecx, N; std; rep stosq; cld; mov edi, ecx",
    "lea rsi, [rip + arena]; lea rdi, [rip + arena + N]; mov ecx, N; repe cmpsb; mov esi, ecx; mov edi, eax",
];
#[rustfmt::skip]
const SSE: &[&str] = &["movdqu xmmV, M", "movdqu M, xmmW", "paddq xmmV, xmmW", "movq A, xmmV", "pxor xmmV, [rip + arena + 16 * N]"];
#[rustfmt::skip]
const AVX2: &[&str] = &[
    "vpaddq ymmV, ymmW, M", "vpmaskmovd M, ymmV, ymmW", "vpmaskmovq ymmV, ymmW, M", "vpbroadcastd ymmV, M",
    "vpsrld ymm1, ymmV, 24; vmovdqa ymm2, ymmW; lea A, [rip + arena]; vpgatherdd ymm3, [A + ymm1 * 4], ymm2; mov A, B",
];
#[rustfmt::skip]
const AVX512: &[&str] = &[
    "vpaddd zmm2D{kK}, zmmW, M", "vmovdqu64 M{kK}, zmm2D", "kmovw kK, M", "vpcompressd M{kK}, zmmV", "vpxorq zmmV, zmm2D, M{1to8}",
    "vpsrld zmm17, zmmV, 24; lea A, [rip + arena]; vpscatterdd [A + zmm17 * 4]{kK}, zmmW; mov A, B",
    "vpsrlq zmm18, zmmV, 56; lea A, [rip + arena]; vpgatherqq zmm19{kK}, [A + zmm18 * 8]; mov A, C",
];

struct Generator {
    state: u64,
    label_count: u32,
    templates: Vec<&'static str>,
}

impl Generator {
    fn draw_below(&mut self, limit: usize) -> usize {
        self.state = self.state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.state >> 33) as usize % limit
    }

    fn generate_statement(&mut self) -> String {
        let template = self.draw_below(self.templates.len());
        let template = self.templates[template];
        let mut registers = REGISTERS.to_vec();
        // An address never stays in a register, as it differs from run to run.
        registers.retain(|&register| register != "rax" && register != "rcx" || !template.contains('M'));
        let [a, b, c, base, index] = [(); 5].map(|()| registers.swap_remove(self.draw_below(registers.len())));
        let number = self.draw_below(15);
        let label = self.label_count;
        self.label_count += 1;
        let (setup, memory) =
            match self.draw_below(if template.contains('M') && !template.contains('L') { 3 } else { 1 }) {
                0 => (String::new(), format!("[rip + arena + {}]", 8 * self.draw_below(100))),
                1 => (format!("lea {base}, [rip + arena + 512]; "), format!("[{base} - {}]", 8 * number)),
                _ => (
                    format!("lea {base}, [rip + arena]; mov {index}, {number}; "),
                    format!("[{base} + {index} * 8 + 64]"),
                ),
            };
        let cleanup = if setup.is_empty() { String::new() } else { format!("; mov {base}, {c}") };
        let body: String = (template.chars())
            .map(|char| match char {
                'A' => a.to_owned(),
                'B' => b.to_owned(),
                'C' => c.to_owned(),
                'M' => memory.clone(),
                'N' => number.to_string(),
                'Z' => CONDITIONS[self.draw_below(16)].to_owned(),
                'L' => format!(".Lat{label}"),
                'V' | 'W' => self.draw_below(16).to_string(),
                'D' => self.draw_below(10).to_string(),
                'K' => (1 + self.draw_below(7)).to_string(),
                'I' => self.generate_statement(),
                other => other.to_string(),
            })
            .collect();
        format!("{setup}{body}{cleanup}")
    }
}

/// The assembly source of `run_generated_code`.
fn generate_assembly(seed: u64) -> String {
    let has_avx2 = is_x86_feature_detected!("avx2");
    let has_avx512 = is_x86_feature_detected!("avx512f");
    let mut templates = [SCALAR, SCALAR, CONTROL, SSE].concat();
    templates.extend(AVX2.iter().filter(|_| has_avx2));
    templates.extend(AVX512.iter().filter(|_| has_avx512));
    let mut generator = Generator { state: seed, label_count: 0, templates };

    let mut slots: Vec<_> = (0..).zip(REGISTERS).map(|(word, name)| ("mov", name.to_owned(), 8 * word)).collect();
    let (vector_move, prefix, vectors) = match () {
        () if has_avx512 => ("vmovdqu64", "zmm", 32),
        () if has_avx2 => ("vmovdqu", "ymm", 16),
        () => ("movdqu", "xmm", 16),
    };
    slots.extend((0..vectors).map(|number| (vector_move, format!("{prefix}{number}"), 128 + 64 * number)));
    slots.extend((1..8).filter(|_| has_avx512).map(|number| ("kmovw", format!("k{number}"), 3000 + 8 * number)));

    let mut lines = vec![".intel_syntax noprefix; .section .note.GNU-stack, \"\", @progbits; .text".to_owned()];
    lines.push(".globl run_generated_code; run_generated_code:".to_owned());
    lines.push("push rbx; push rbp; push r12; push r13; push r14; push r15".to_owned());
    lines.extend(slots.iter().map(|(op, register, offset)| format!("{op} {register}, [rip + state + {offset}]")));
    lines.push("cmp rax, rbx".to_owned());
    lines.extend((0..600).map(|_| generator.generate_statement()));
    lines.extend(slots.iter().map(|(op, register, offset)| format!("{op} [rip + state + {offset}], {register}")));
    lines.push("pushfq; pop rax; and eax, 0xcd5; mov [rip + state + 120], rax".to_owned());
    lines.push("pop r15; pop r14; pop r13; pop r12; pop rbp; pop rbx; ret\n".to_owned());
    lines.join("\n")
}

#[test]
fn generated_code_computes_the_same_state_when_translated_and_interrupted() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let driver = Source::new("translator/driver.c");
    let seeds = std::env::var("STRIDESCOPE_SEEDS").map_or(12, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        let source = sandbox.write_file("generated.s", generate_assembly(seed));
        // A fixed address is too far from the code cache for `rip`-relative operands.
        sandbox.compile_program(
            if seed % 2 == 0 { "gcc -O2 -g generated.s" } else { "gcc -O2 -g -no-pie generated.s" },
            &driver,
        );
        let arguments = ["./program", "40000", "alarms"];
        let has_alarms = seed % 4 < 2;
        sandbox.assert_matches_native_run(&arguments[..2 + usize::from(has_alarms)], |mode, report| {
            let list_rows = || report.get_table("access").iter().filter(|row| row["file"] == source.path());
            // Alarms end sampled bursts early.
            assert!(list_rows().count() > 0 || has_alarms && mode == Mode::Sampled, "{mode:?}");
            assert!(list_rows().all(|row| row["exact"] == (mode == Mode::Exact)), "{:#}", report.0["notes"]);
        });
    }
}

#[test]
fn counts_for_each_instruction_equal_valgrinds() {
    require_tools!("gcc", "valgrind");
    let sandbox = Sandbox::new();
    let source = sandbox.write_file("small.c", {
        let loops = std::fs::read_to_string(Source::new("patterns/loops.c").0).unwrap();
        loops.replace("N = 1 << 19, SIDE = 1024", "N = 1 << 11, SIDE = 64")
    });
    for level in ["-O0", "-O3"] {
        sandbox.compile_program(&format!("gcc -g -no-pie {level}"), &source);
        sandbox.profile_program(Mode::Exact, &["./program", "2"]);
        let mut actual = BTreeMap::<_, u64>::new();
        for row in
            sandbox.read_report(&["--by", "pc"]).get_table("access").iter().filter(|row| row["function"] != "main")
        {
            if row["file"] == source.path() {
                let pc = u64::from_str_radix(&row["pc"].as_str().unwrap()[2..], 16).unwrap();
                *actual.entry((pc, row["op"] == "store")).or_default() += row["bytes"].as_u64().unwrap();
            }
        }
        // Without these options valgrind drops loads whose results it does not need.
        sandbox.run_shell("valgrind --tool=lackey --trace-mem=yes --vex-iropt-level=0 --log-file=log ./program 2");
        let mut reference = BTreeMap::<_, u64>::new();
        let mut pc = 0;
        let kernels = sandbox.run_shell(
            "nm -S --defined-only program | grep -i ' t ' | grep -v ' main$\\| _\\|tm_clones\\|frame_dummy'",
        );
        let parse_hex = |text: &str| u64::from_str_radix(text, 16).unwrap();
        let kernels: Vec<_> = kernels
            .lines()
            .map(|line| parse_hex(&line[..16])..parse_hex(&line[..16]) + parse_hex(&line[17..33]))
            .collect();
        for line in sandbox.read_file("log").lines().filter(|line| !line.starts_with("==")) {
            let kind = line[..2].trim();
            let (address, bytes) = line[3..].split_once(',').unwrap();
            pc = if kind == "I" { parse_hex(address) } else { pc };
            for is_store in [false, true].into_iter().filter(|_| kernels.iter().any(|kernel| kernel.contains(&pc))) {
                if kind == "M" || kind == if is_store { "S" } else { "L" } {
                    *reference.entry((pc, is_store)).or_default() += bytes.parse::<u64>().unwrap();
                }
            }
        }
        // At -O3 a helper is inlined into `main`, under its own name.
        actual.retain(|(pc, _), _| kernels.iter().any(|kernel| kernel.contains(pc)));
        assert!(reference.len() > 40);
        assert_eq!(actual, reference, "{level}");
    }
}
