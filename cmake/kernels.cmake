# Lists the tiers and the kernel families.

# Tiers are listed fastest first. One that EXTENDS another has the same vectors and some more instructions.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    taut_tier(amx amx.h EXTENDS avx512vbmi2 FLAGS -mamx-tile -mamx-int8 PROBE tilerelease)
  endif()
  taut_tier(avx512vbmi2 avx512.h EXTENDS avx512vnni FLAGS -mavx512vbmi -mavx512vbmi2)
  taut_tier(avx512vnni avx512.h EXTENDS avx512 FLAGS -mavx512vnni)
  taut_tier(avx512 avx512.h FLAGS -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c)
  taut_tier(avxvnni avx2.h EXTENDS avx2 FLAGS -mavxvnni PROBE "{vex} vpdpbusd %ymm0, %ymm0, %ymm0")
  taut_tier(avx2 avx2.h FLAGS -mavx2 -mfma -mf16c -mtune=haswell)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC's first scheduling pass makes the decode loops spill their vectors.
  taut_tier(i8mm neon.h EXTENDS neon
    FLAGS -march=armv8.2-a+dotprod+i8mm $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  taut_tier(neon neon.h FLAGS -march=armv8.2-a+dotprod)
endif()
taut_tier(portable portable.h)
taut_choose_tiers()

# A family is a folder of csrc. GAINS lists the extending tiers whose instructions its kernels use. On the other
# extending tiers it borrows the library of the tier below.
taut_family(linear_int8 GAINS avxvnni avx512vnni avx512vbmi2 amx i8mm)
taut_family(linear_fp32 GAINS avx512vbmi2)
taut_family(linear)
taut_family(attention GAINS avxvnni avx512vnni i8mm)
taut_family(recurrent)
taut_family(potential)
taut_family(training)
taut_family(rowwise)
taut_family(experts)
taut_family(fitting)
taut_family(probes GAINS avxvnni avx512vnni amx i8mm)
