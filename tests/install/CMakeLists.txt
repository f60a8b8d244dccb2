cmake_minimum_required(VERSION 4.4)
project(embed LANGUAGES C CXX)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF) # GCC's scan fails on a path that is not ASCII.
find_package(cab REQUIRED)
add_executable(embed embed.cpp)
target_link_libraries(embed PRIVATE cab::cab)
