#include <ATen/ATen.h>

#include <iostream>

#include "interp/runtime/session.h"

int main() {
  cab::Session session({});
  session.define("x", at::arange(1, 4));
  const cab::Source script{.name = "embedded", .text = "report total = x @ x"};
  const cab::Result result = session.run(std::make_shared<cab::Source>(script));
  for (const cab::Diagnostic& error : result.errors) std::cerr << cab::render(error);
  for (const auto& [name, value] : result.reports) std::cout << name << " = " << value.as_double() << '\n';
  return static_cast<int>(result.status);
}
