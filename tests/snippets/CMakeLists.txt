# The snippets of the general pages. Those of an adapter's page are in that adapter's test.
set(CMAKE_CUDA_FLAGS_RELEASE -O0)

gpuarena_test(docs.every_snippet "python3 '${GPUARENA_SNIPPETS}' '${PROJECT_SOURCE_DIR}'")

gpuarena_program(snippets_c c_pages.c)
add_dependencies(snippets_c standin_cuda)
gpuarena_test(docs.c "LD_LIBRARY_PATH=standin/cuda snippets_c")

gpuarena_program(snippets_cpp cpp_pages.cu LINK harness)
gpuarena_test(cpp "snippets_cpp --jobs 4 --timeout 20" SUITE docs)
