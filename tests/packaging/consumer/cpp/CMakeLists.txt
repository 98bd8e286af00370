enable_language(CXX)
set(CMAKE_CXX_STANDARD 11)
add_library(with_old_standard OBJECT client.cpp)
target_link_libraries(with_old_standard PRIVATE gpuarena::gpuarena)
