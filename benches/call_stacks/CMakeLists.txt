gpuarena_program(call_stack_depth depth.cpp BUNDLE)
gpuarena_test(cost "call_stack_depth backend=cuda" SUITE call_stacks BUNDLE_ONLY)
